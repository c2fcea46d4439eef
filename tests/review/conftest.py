import shutil

import pytest
from support.dicom import save, slices_of

from nodulenet.cli import main


@pytest.fixture(scope="session")
def predicted(tmp_path_factory, chest):
    """`ct` holds a chest with nodules of 14 and 9 mm, and `out` its graded result."""
    folder = tmp_path_factory.mktemp("predicted")
    save(slices_of(chest.scan, StudyDate="20240101"), folder / "ct")
    assert main(["predict", str(folder / "ct"), "-o", str(folder / "out"), "--guideline", "lung-rads"]) == 0
    return folder


@pytest.fixture
def results(predicted, tmp_path):
    return shutil.copytree(predicted / "out", tmp_path / "out")
