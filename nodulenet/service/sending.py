"""Sending objects by C-STORE or STOW-RS. Each comes out as sent, refused for good, or to be tried again."""

import base64
import http.client
import secrets
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pydicom
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, evt

from nodulenet.service.listener import tls_context, without_delay
from nodulenet.service.queue import PENDING, REFUSED, SENT
from nodulenet.service.settings import DICOM_DESTINATION, NodeSettings

Outcome = tuple[str, str]  # a state, and why
_TIMEOUT_S = 30
_HTTP_REFUSALS = (400, 409, 413, 415, 422)


def without_password(destination: str) -> str:
    parts = urlsplit(destination) if "://" in destination else None
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if parts else destination


def _of_status(status: int | None) -> Outcome:
    if status is None:
        return PENDING, "no answer"
    if status == 0 or status >> 12 == 0xB or status in (0x0001, 0x0107, 0x0111, 0x0116):  # warnings, or a duplicate
        return SENT, ""
    is_passing = status >> 8 == 0xA7 or status in (0x0110, 0x0213)  # out of resources, or a failure of its own
    return PENDING if is_passing else REFUSED, f"status 0x{status:04X}"


def _by_c_store(files: list[Path], destination: str, settings: NodeSettings) -> Iterator[Outcome]:
    target = DICOM_DESTINATION.fullmatch(destination)
    datasets = [pydicom.dcmread(file) for file in files]
    assert target is not None
    ae = AE(settings.ae_title)
    ae.connection_timeout = 5
    ae.acse_timeout = _TIMEOUT_S
    ae.dimse_timeout = _TIMEOUT_S
    for kind in dict.fromkeys(dataset.SOPClassUID for dataset in datasets):
        ae.add_requested_context(kind, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
    tls = (tls_context(settings, as_server=False), target["host"]) if settings.send_tls else None
    handlers: list[Any] = [(evt.EVT_CONN_OPEN, without_delay)]
    association = ae.associate(
        target["host"], int(target["port"]), ae_title=target["title"], tls_args=tls, evt_handlers=handlers
    )
    refused = {context.abstract_syntax for context in association.rejected_contexts}
    was_established = association.is_established
    try:
        for dataset in datasets:
            if dataset.SOPClassUID in refused:
                yield REFUSED, f"it takes no {dataset.SOPClassUID.name}"
            elif not was_established:
                yield PENDING, "it rejects the association" if association.is_rejected else "it cannot be reached"
            else:
                status = association.send_c_store(dataset).get("Status")
                yield _of_status(status)
                if status is None:
                    return
    finally:
        association.release()


def _by_stow(files: list[Path], destination: str, settings: NodeSettings) -> Iterator[Outcome]:
    url = urlsplit(destination)
    boundary = secrets.token_hex(16)
    path = url.path.rstrip("/").removesuffix("/studies") + "/studies"
    headers = {
        "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
        "Accept": "application/dicom+json",
    }
    if url.username:
        headers["Authorization"] = (
            "Basic " + base64.b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()
        )
    if url.scheme == "https":
        connection: http.client.HTTPConnection = http.client.HTTPSConnection(
            url.hostname or "", url.port, timeout=_TIMEOUT_S, context=tls_context(settings, False)
        )
    else:
        connection = http.client.HTTPConnection(url.hostname or "", url.port, timeout=_TIMEOUT_S)
    with closing(connection):
        connection.connect()
        for file in files:
            start = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n"
            end = f"\r\n--{boundary}--\r\n"
            try:
                connection.request("POST", path, start.encode() + file.read_bytes() + end.encode(), headers)
                response = connection.getresponse()
                response.read()
            except (OSError, http.client.HTTPException):
                yield PENDING, "no answer"
                return
            state = SENT if response.status in (200, 202) else REFUSED if response.status in _HTTP_REFUSALS else PENDING
            yield state, "" if state == SENT else f"HTTP {response.status}"


def send(files: list[Path], destination: str, settings: NodeSettings) -> Iterator[Outcome]:
    """One outcome for each file, in their order."""
    done = 0
    try:
        while done < len(files):  # A peer may hang up on one kind of object. The rest then get a new connection.
            for outcome in (_by_stow if "://" in destination else _by_c_store)(files[done:], destination, settings):
                done += 1
                yield outcome
    except (OSError, RuntimeError, ValueError) as error:
        yield from [(PENDING, f"it cannot be reached ({type(error).__name__})")] * (len(files) - done)
