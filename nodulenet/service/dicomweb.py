"""Asking another system by DICOMweb: STOW-RS, QIDO-RS and WADO-RS."""

import io
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import httpx
from pydicom import Dataset
from python_multipart.multipart import MultipartParser, parse_options_header

from nodulenet.core.errors import UsageError
from nodulenet.service.dimse import NO_ANSWER, Receipt, receipt_of
from nodulenet.service.outbox import Delivered
from nodulenet.service.peers import CONNECT_SECONDS, PeerError
from nodulenet.service.settings import NodeSettings

JSON_TYPE = "application/dicom+json"
_PARTS_TYPE = 'multipart/related; type="application/dicom"'
_REFUSALS = (400, 409, 413, 415, 422)
_LONGEST_REPLY_BYTES = 10_000_000
_LONGEST_FETCH_SECONDS = 600
_CANNOT_UNDERSTAND = 0xC000
# Tags, as DICOM's JSON writes them.
STORED = "00081199"
FAILED = "00081198"
INSTANCE = "00081155"
FAILURE_REASON = "00081197"


class Parts:
    """Cuts a multipart body, which comes in blocks, into its parts."""

    def __init__(self, content_type: str, on_part: Callable[[bytes], object], most_bytes: float) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/related" or b"boundary" not in options:
            raise UsageError(f"The body must be {_PARTS_TYPE}, with a boundary.")
        self._on_part = on_part
        self._most_bytes = most_bytes
        self._part = bytearray()
        self._has_ended = False
        callbacks: Any = {"on_part_data": self._add, "on_part_end": self._end_part, "on_end": self._end}
        self._parser = MultipartParser(options[b"boundary"], callbacks)

    def _add(self, data: bytes, start: int, end: int) -> None:
        self._part += data[start:end]
        if len(self._part) > self._most_bytes:
            raise UsageError(f"An object may have {self._most_bytes / 1e6:g} MB.")

    def _end_part(self) -> None:
        self._on_part(bytes(self._part))
        self._part.clear()

    def _end(self) -> None:
        self._has_ended = True

    def write(self, block: bytes) -> None:
        """Raises `UsageError` if it is not well formed."""
        try:
            self._parser.write(block)
        except ValueError as error:
            raise UsageError("The multipart body is not well formed.") from error

    def close(self) -> None:
        """Raises `UsageError` if the body was cut short."""
        if not self._has_ended:
            raise UsageError("The multipart body ends before its last boundary.")


def _listed(reply: Any, sequence: str, instance: str) -> dict[str, Any] | None:
    items = reply.get(sequence, {}).get("Value", ())
    return next((each for each in items if each.get(INSTANCE, {}).get("Value") == [instance]), None)


def _receipt(status: int, body: bytes, instance: str) -> Receipt:
    """Only a reply that lists the instance says that it has arrived: a proxy's login page is a 200 too."""
    try:
        reply = json.loads(body)
        reply = reply[0] if isinstance(reply, list) else reply
        if failure := _listed(reply, FAILED, instance):
            return receipt_of(int(failure.get(FAILURE_REASON, {}).get("Value", [0])[0]) or _CANNOT_UNDERSTAND)
        if _listed(reply, STORED, instance):
            return Receipt(Delivered.SENT)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass  # It is no reply of STOW-RS, and its status must do.
    if status in _REFUSALS:
        return Receipt(Delivered.REFUSED, f"HTTP {status}")
    return Receipt(Delivered.PENDING, f"HTTP {status}, and the reply does not list the object")


def _blocks(response: httpx.Response, seconds: float) -> Iterator[bytes]:
    """A peer that answers drop by drop never lets a socket time out."""
    deadline = time.monotonic() + seconds
    for block in response.iter_bytes():
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("the answer takes too long")
        yield block


class WebPeer:
    """The address's own query goes with every request."""

    def __init__(self, address: str, settings: NodeSettings) -> None:
        self._url = urlsplit(address)
        self._settings = settings

    def _address(self, path: str, query: str = "") -> str:
        base = self._url.path.rstrip("/").removesuffix("/studies")
        return self._url._replace(path=base + path, query="&".join(filter(None, [self._url.query, query]))).geturl()

    @contextmanager
    def _client(self) -> Iterator[httpx.Client]:
        token = None if self._url.username else self._settings.bearer_token()
        with httpx.Client(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(self._settings.timeout_seconds, connect=CONNECT_SECONDS),
            verify=self._url.scheme == "https" and self._settings.tls(as_server=False),
            trust_env=False,
        ) as client:
            yield client

    def _body(self, response: httpx.Response) -> bytes:
        body = bytearray()
        for block in _blocks(response, self._settings.timeout_seconds):
            body += block
            if len(body) > _LONGEST_REPLY_BYTES:
                break
        return bytes(body)

    def store(self, datasets: Sequence[Dataset], may_send: Callable[[], bool]) -> Iterator[Receipt]:
        """One for each in turn. It ends early if `may_send` says no, which is asked once the peer is reached."""
        boundary = secrets.token_hex(16)
        headers = {"Content-Type": f"{_PARTS_TYPE}; boundary={boundary}", "Accept": JSON_TYPE}

        def once_reached(body: bytes) -> Iterator[bytes]:
            if not may_send():
                raise InterruptedError
            yield body

        with self._client() as client:
            for dataset in datasets:
                file = io.BytesIO()
                dataset.save_as(file)
                start = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
                body = start + file.getvalue() + f"\r\n--{boundary}--\r\n".encode()
                own = headers | {"Content-Length": str(len(body))}
                try:
                    with client.stream(
                        "POST", self._address("/studies"), content=once_reached(body), headers=own
                    ) as got:
                        yield _receipt(got.status_code, self._body(got), dataset.SOPInstanceUID)
                except InterruptedError:
                    return
                except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                    raise PeerError("it cannot be reached") from error
                except httpx.HTTPError:
                    yield NO_ANSWER

    @contextmanager
    def _got(self, address: str, accept: str) -> Iterator[httpx.Response]:
        try:
            with self._client() as client, client.stream("GET", address, headers={"Accept": accept}) as response:
                if response.status_code not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
                    raise PeerError(f"HTTP {response.status_code}")
                yield response
        except (httpx.HTTPError, UsageError, ValueError, TypeError, LookupError) as error:
            raise PeerError(f"no usable answer ({type(error).__name__})") from error

    def find(self, query: Dataset) -> list[Dataset]:
        """The studies or the series that fit. Raises `PeerError`."""
        is_for_series = query.QueryRetrieveLevel == "SERIES"
        path = f"/studies/{quote(query.StudyInstanceUID)}/series" if is_for_series else "/studies"
        elements = [each for each in query if each.keyword not in ("QueryRetrieveLevel", "SpecificCharacterSet")]
        terms = [(each.keyword, each.value) if each.value else ("includefield", each.keyword) for each in elements]
        with self._got(self._address(path, urlencode(terms, quote_via=quote)), JSON_TYPE) as response:
            return [Dataset.from_json(each) for each in json.loads(self._body(response) or b"[]")]

    def fetch(self, query: Dataset, on_instance: Callable[[bytes], object]) -> None:
        """Gives each file of a series to `on_instance`. Raises `PeerError`."""
        path = f"/studies/{quote(query.StudyInstanceUID)}/series/{quote(query.SeriesInstanceUID)}"
        with self._got(self._address(path), f"{_PARTS_TYPE}; transfer-syntax=*") as response:
            parts = Parts(response.headers.get("content-type", ""), on_instance, self._settings.max_upload_bytes)
            for block in _blocks(response, _LONGEST_FETCH_SECONDS):
                parts.write(block)
            parts.close()
