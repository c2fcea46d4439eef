"""A file's pixels, in any transfer syntax, as Hounsfield units."""

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import parse_basic_offsets
from pydicom.pixels import pixel_array

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import AIR_HU
from nodulenet.io.dicom.decoders import CODECS, PLUGIN
from nodulenet.io.dicom.files import DicomFile, parse, text_of
from nodulenet.io.dicom.frames import Frame

TRANSFER_SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *CODECS)
_PIXEL_ELEMENT_STARTS: dict[str, bytes] = {
    uid.ImplicitVRLittleEndian: b"\xe0\x7f\x10\0",
    uid.ExplicitVRLittleEndian: b"\xe0\x7f\x10\0OW\0\0",
}
_LENGTH_BYTES = 4  # between an element's start and its value
_EMPTY_TABLE = b"\xfe\xff\x00\xe0" + bytes(_LENGTH_BYTES)
_USUAL_BITS = 16
_USUAL_LAYOUT = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "BitsAllocated": _USUAL_BITS}
_LOWEST_HU = -32768  # as int16 holds them
_HIGHEST_HU = 32767
_ALWAYS_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_MAYBE_LOSSY = (uid.JPEGLSNearLossless, uid.JPEG2000, uid.JPEG2000MC, uid.HTJ2K)


def is_lossy(header: pydicom.Dataset) -> bool:
    """Whether its pixels were ever compressed with loss, by its own word or by its transfer syntax."""
    syntax = header.file_meta.get("TransferSyntaxUID")
    flag = text_of(header, "LossyImageCompression")
    if flag in ("01", "1") or syntax in _ALWAYS_LOSSY:
        return True
    return syntax in _MAYBE_LOSSY and flag != "00"


def _with_defaults(dataset: pydicom.Dataset) -> pydicom.Dataset:
    """What sloppy writers leave out, where a CT leaves no choice."""
    for keyword, value in _USUAL_LAYOUT.items():
        if not dataset.get(keyword):
            setattr(dataset, keyword, value)
    dataset.BitsStored = dataset.get("BitsStored") or dataset.BitsAllocated
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    return dataset


def _without_wrong_offsets(dataset: pydicom.Dataset) -> pydicom.Dataset:
    """Some writers list each fragment in the table of frames. pydicom finds the frames without a table too."""
    if dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        count = len(parse_basic_offsets(dataset.PixelData))
        if count == 1 or count != int(dataset.get("NumberOfFrames") or 1):
            table_bytes = len(_EMPTY_TABLE) + _LENGTH_BYTES * count
            dataset.PixelData = _EMPTY_TABLE + dataset.PixelData[table_bytes:]
    return dataset


def _padding(dataset: pydicom.Dataset, stored: np.ndarray) -> np.ndarray | None:
    """Some scanners name a padding value that real tissue has too; true padding fills the corners."""
    limits = [dataset.get(key) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Writers often give a signed value as unsigned, or the reverse.
    values = np.array([limit for limit in limits if isinstance(limit, int)], np.int64).astype(stored.dtype)
    if not values.size:
        return None
    low = values.min()
    high = values.max()
    if not any(low <= corner <= high for corner in (stored[0, 0], stored[-1, -1])):
        return None
    return (stored >= low) & (stored <= high)


def _readable(file: DicomFile) -> pydicom.Dataset:
    dataset = parse(file.location, with_pixels=True)
    if dataset is None or "PixelData" not in dataset:
        raise ScanError(f"'{file.location}' has no pixels, so it may be truncated. Copy it again.")
    syntax = _with_defaults(dataset).file_meta.TransferSyntaxUID
    if syntax not in TRANSFER_SYNTAXES:
        raise ScanError(
            f"'{file.location}' has the transfer syntax {syntax} ({syntax.name if syntax.keyword else 'private'}), "
            "which cannot be decoded. Export the series uncompressed."
        )
    if dataset.get("PixelRepresentation") is None:
        raise ScanError(f"'{file.location}' has no PixelRepresentation, so its values have no sign. Export it again.")
    if dataset.SamplesPerPixel != 1:
        raise ScanError(f"'{file.location}' is in colour, not in Hounsfield units. Give the original CT.")
    return dataset


def _plain_values(frame: Frame) -> np.ndarray | None:
    """Those of an uncompressed 16-bit slice, with no second parse of its header. None for any other file."""
    header = frame.file.header
    start = _PIXEL_ELEMENT_STARTS.get(text_of(header.file_meta, "TransferSyntaxUID"))
    samples = header.get("SamplesPerPixel")
    bits_allocated = header.get("BitsAllocated")
    bits_stored = header.get("BitsStored")
    is_signed = header.get("PixelRepresentation")
    if not start or samples != 1 or bits_allocated != _USUAL_BITS:
        return None
    if bits_stored not in range(1, _USUAL_BITS + 1) or is_signed not in (0, 1):
        return None
    dtype = np.dtype("<i2" if is_signed else "<u2")
    rows, columns = frame.shape
    size = rows * columns * dtype.itemsize
    expected = start + size.to_bytes(_LENGTH_BYTES, "little")
    with frame.file.location.open() as stream:
        stream.seek(header.header_bytes)
        if stream.read(len(expected)) != expected:
            return None
        raw = stream.read(size)
    if len(raw) < size:
        return None
    values = np.frombuffer(raw, dtype).reshape(frame.shape)
    unused = _USUAL_BITS - bits_stored
    return (values << unused) >> unused if unused else values


def _decoded_values(dataset: pydicom.Dataset, frame: Frame) -> np.ndarray:
    try:
        plugin = PLUGIN if dataset.file_meta.TransferSyntaxUID in CODECS else ""
        return pixel_array(_without_wrong_offsets(dataset), index=frame.index, decoding_plugin=plugin).reshape(
            frame.shape
        )
    except MemoryError:
        raise
    except Exception as error:  # Each codec fails in its own way.
        raise ScanError(
            f"the pixels of '{frame.file.location}' cannot be read, so it is truncated or damaged "
            f"({str(error).strip().splitlines()[-1]}). Copy it again."
        ) from error


def read_frames(frames: list[Frame], planes: list[np.ndarray]) -> None:
    """Fills `planes`, each `[rows, columns]`, with the HU of `frames`, which are all of one file."""
    plain = _plain_values(frames[0])
    dataset = _readable(frames[0].file) if plain is None else frames[0].file.header
    for frame, plane in zip(frames, planes):
        stored = _decoded_values(dataset, frame) if plain is None else plain
        hu = stored.astype(np.float32)
        hu *= frame.slope
        hu += frame.intercept
        if (padding := _padding(dataset, stored)) is not None:
            hu[padding] = AIR_HU
        plane[...] = hu.clip(_LOWEST_HU, _HIGHEST_HU, out=hu)


def read_plane(frame: Frame) -> np.ndarray:
    """One slice's HU, `[rows, columns]` in float32."""
    plane = np.empty(frame.shape, np.float32)
    read_frames([frame], [plane])
    return plane
