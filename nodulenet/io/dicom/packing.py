"""Limits on what packed data may unpack to. CT packs to a third or so; only made-up data packs a hundredfold."""

import os
import zlib
from typing import IO

from nodulenet.core.errors import ScanError

MOST_RATIO = 100
ANY_RATIO_UP_TO_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 16  # It inflates to 64 MiB at most.
_META_WITHIN_BYTES = 4096
_DEFLATED = b"1.2.840.10008.1.2.1.99"
TOO_DENSE = (
    f"unpacks to over {ANY_RATIO_UP_TO_BYTES >> 20} MiB and over {MOST_RATIO} times its size, as no real scan does. "
    "If it is one, store it unpacked."
)


def most_bytes(packed_bytes: int) -> int:
    """What so many bytes may unpack to."""
    return max(ANY_RATIO_UP_TO_BYTES, MOST_RATIO * packed_bytes)


def check_deflated(file: IO[bytes]) -> None:
    """Raises `ScanError` if a DICOM file is deflated beyond the limit. The library would inflate it all at once."""
    from pydicom.filereader import read_dataset, read_preamble

    is_deflated = _DEFLATED in file.read(_META_WITHIN_BYTES)
    limit = most_bytes(file.seek(0, os.SEEK_END))
    file.seek(0)
    if not is_deflated:
        return
    read_preamble(file, force=True)  # type: ignore[arg-type]
    read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)  # type: ignore[arg-type]
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    size = 0
    while block := file.read(_BLOCK_BYTES):
        size += len(inflater.decompress(block))
        if size > limit:
            raise ScanError(f"It {TOO_DENSE}")
    file.seek(0)
