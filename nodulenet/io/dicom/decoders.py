"""A decoding plugin for pydicom, which gives it imagecodecs' JPEG, JPEG-LS and JPEG 2000 decoders."""

from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN = "nodulenet"
CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(set(uid.JPEG2000TransferSyntaxes) - {uid.JPEG2000MC, uid.JPEG2000MCLossless}, "jpeg2k_decode"),
}
_END_OF_IMAGE = b"\xff\xd9"


def is_available(syntax: str) -> bool:
    """pydicom asks each plugin this."""
    return syntax in CODECS


def decode_frame(content: bytes, runner: DecodeRunner) -> bytes:
    """One frame's stored values."""
    import imagecodecs

    if _END_OF_IMAGE not in content:  # libjpeg would make up the rest.
        raise ValueError("a frame's data stop before its end")
    values = getattr(imagecodecs, CODECS[runner.transfer_syntax])(content)
    return values.astype(f"<{values.dtype.kind}{runner.bits_allocated // 8}", copy=False).tobytes()


for _syntax in CODECS:
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))
