"""Training data as people have it. Each layout becomes a list of `Record`s."""

from nodulenet.core.config import DataConfig
from nodulenet.core.errors import UsageError
from nodulenet.io.datasets.dicom_folder import read_dicom_folder
from nodulenet.io.datasets.folder import find_table, read_folder
from nodulenet.io.datasets.lidc import read_lidc
from nodulenet.io.datasets.lidc_xml import series_of
from nodulenet.io.datasets.other_tools import read_decathlon, read_monai, read_nndetection
from nodulenet.io.datasets.records import Dataset, Record, phantom_dataset
from nodulenet.io.dicom.files import walk

__all__ = ["Dataset", "Record", "read_dataset"]

_READERS = {
    "folder": read_folder,
    "lidc": read_lidc,
    "monai": read_monai,
    "nndetection": read_nndetection,
    "decathlon": read_decathlon,
    "dicom": read_dicom_folder,
}


def _detect_format(config: DataConfig) -> str:
    assert config.root is not None
    if config.datalist:
        return "monai"
    if (config.root / "raw_splitted").is_dir():
        return "nndetection"
    if (config.root / "imagesTr").is_dir():
        return "decathlon"
    if find_table(config.annotations, config.root, "annotations.csv") or (config.root / "masks").is_dir():
        return "folder"
    is_lidc = any(series_of(path) for path in walk(config.root) if path.suffix.lower() == ".xml")
    return "lidc" if is_lidc and config.labels is None else "dicom"


def read_dataset(config: DataConfig) -> Dataset:
    """Lists the cases that the config names, with their tables. No voxel is read."""
    if config.format == "phantoms":
        if config.root is not None:
            raise UsageError("The config generates phantoms, so data.root would be ignored. Add data.format=auto.")
        return phantom_dataset(config.phantoms)
    if config.root is None:
        raise UsageError("The config names no data. Add data.root=FOLDER to the command.")
    if not config.root.is_dir():
        raise UsageError(f"data.root is {config.root}, which is not a folder. Give data.root=FOLDER.")
    layout = _detect_format(config) if config.format == "auto" else config.format
    return _READERS[layout](config.root, config)
