"""The objects that go back for a study. Changed content gets new UIDs, and names the report that it replaces."""

from collections.abc import Callable, Collection
from pathlib import Path

from pydicom import Dataset

from nodulenet.reporting.dicom.captures import captures_of, pdf_of
from nodulenet.reporting.dicom.files import save_object
from nodulenet.reporting.dicom.presentation import presentation_of
from nodulenet.reporting.dicom.report import report_of
from nodulenet.reporting.dicom.segmentation import segmentation_of
from nodulenet.reporting.dicom.series import DicomResult, Predecessor
from nodulenet.reporting.dicom.structures import structures_of
from nodulenet.service.inbox import name_from
from nodulenet.service.studies import Revision, Study

Objects = dict[str, Dataset]
_ONE_OBJECT_KINDS = {"presentation": presentation_of, "pdf": pdf_of, "rtstruct": structures_of}


def objects_of(result: DicomResult, kinds: Collection[str]) -> Objects:
    """By the names of their files."""
    segmentation = segmentation_of(result)
    objects = {"seg": segmentation if "seg" in kinds else None, "sr": report_of(result, segmentation)}
    if "pictures" in kinds:
        objects |= {f"capture-{number}": capture for number, capture in enumerate(captures_of(result), 1)}
    objects |= {kind: make(result) for kind, make in _ONE_OBJECT_KINDS.items() if kind in kinds}
    return {name: dataset for name, dataset in objects.items() if dataset is not None}


def revision_for(
    study: Study, content: str, said: str, make: Callable[[Predecessor | None], Objects], state_folder: Path
) -> Revision:
    """The one that says `content`. A revision that nobody was offered is forgotten, and replaces nothing."""
    same = next((each for each in (study.offered, study.current) if each and each.content == content), None)
    if same and all((state_folder / file).exists() for file in same.files):
        return same
    replaces = study.offered.report if study.offered else None
    if same:
        replaces = same.replaces
    objects = make(Predecessor(*replaces) if replaces else None)
    # Each revision has a folder of its own, so none changes while it is being sent.
    folder = f"outbox/{study.id}/{name_from(content, replaces)}"
    files = {f"{folder}/{name}.dcm": dataset for name, dataset in objects.items()}
    for file, dataset in files.items():
        save_object(dataset, state_folder / file, durable=True)
    report = str(objects["sr"].SeriesInstanceUID), str(objects["sr"].SOPInstanceUID)
    return Revision(content=content, said=said, files=tuple(files), report=report, replaces=replaces)
