"""The addresses of other systems, and the means to reach one by DICOM's own protocol."""

import re
import socket
import ssl
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from nodulenet.core.errors import NoduleNetError

_DICOM_ADDRESS = re.compile(r"(?P<title>[!-?A-\[\]-~][ -?A-\[\]-~]{0,15})@\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d+)")
_PORTS = range(1, 65536)
CONNECT_SECONDS = 5


class PeerError(NoduleNetError):
    """Another system has not done what it was asked. The message names no patient and no secret."""


class UnansweredError(PeerError):
    """It has not said how a request ended, and may still be at work on it."""


class DicomAddress(NamedTuple):
    """`AET@HOST:PORT`."""

    title: str
    host: str
    port: int

    @classmethod
    def of(cls, address: str) -> "DicomAddress":
        """Raises `ValueError` if it is none."""
        parts = _DICOM_ADDRESS.fullmatch(address)
        if parts is None:
            raise ValueError(
                f"'{shown(address)}' is neither AET@HOST:PORT nor the http(s) address of a DICOMweb server"
            )
        return cls(parts["title"], parts["host"], int(parts["port"]))


def is_web(address: str) -> bool:
    """Whether it is a DICOMweb server's."""
    return re.match(r"https?://[^/]", address) is not None


def checked_address(address: str) -> str:
    """Raises `ValueError` if no system can have it."""
    port = urlsplit(address).port if is_web(address) else DicomAddress.of(address).port
    if port is not None and port not in _PORTS:
        raise ValueError(f"the port of '{shown(address)}' is not from 1 to 65535")
    return address


def without_password(address: str) -> str:
    """As the queue keeps it."""
    if "://" not in address:
        return address
    parts = urlsplit(address)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def shown(address: str) -> str:
    """For logs and pages. A query may hold a key too."""
    return without_password(address).partition("?")[0] if "://" in address else address


def tls_context(cert: Path | None, key: Path | None, authority: Path | None, as_server: bool) -> ssl.SSLContext:
    """With an `authority`, the other side must show a certificate that it has signed."""
    try:
        purpose = ssl.Purpose.CLIENT_AUTH if as_server else ssl.Purpose.SERVER_AUTH
        context = ssl.create_default_context(purpose, cafile=authority)
        if cert:
            context.load_cert_chain(cert, key)
    except OSError as error:
        raise NoduleNetError(f"The TLS certificate, key or authority cannot be loaded ({error}).") from error
    if authority:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def tune_socket(event: Any) -> None:
    """For a new connection. The library would wait for ever on half a message, and 40 ms for each small answer."""
    connection = event.assoc.dul.socket.socket
    connection.settimeout(event.assoc.network_timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
