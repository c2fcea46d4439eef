"""Asking another system by DICOMweb: STOW-RS, QIDO-RS and WADO-RS."""

import io
import logging
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import requests
from dicomweb_client.api import DICOMwebClient
from pydicom import Dataset
from pydicom.errors import InvalidDicomError
from requests.adapters import HTTPAdapter

from nodulenet.service.dimse import NO_ANSWER, WARNINGS, Receipt, receipt_of
from nodulenet.service.outbox import Delivered
from nodulenet.service.peers import CONNECT_SECONDS, PeerError, shown
from nodulenet.service.settings import NodeSettings

JSON_TYPE = "application/dicom+json"
_REFUSALS = (400, 409, 413, 415, 422)
_LONGEST_REPLY_BYTES = 10_000_000
_LONGEST_FETCH_SECONDS = 600
_BLOCK_BYTES = 10**6
_NEVER_CHUNKED_BYTES = 2**40  # Some servers take no chunked request.
_CANNOT_UNDERSTAND = 0xC000
_ANY_SYNTAX = (("application/dicom", "*"),)
# Whatever the library makes of a wrong answer.
_SIGNS_OF_A_WRONG_ANSWER = (OSError, ValueError, TypeError, LookupError, AttributeError, SyntaxError, InvalidDicomError)


class _Withdrawn(Exception):
    """What was about to be sent is no longer true."""


class _Adapter(HTTPAdapter):
    """Gives each request the node's TLS settings, and each answer a limit in size and time."""

    def __init__(self, tls: ssl.SSLContext, most_bytes: float, most_seconds: float, timers: ExitStack) -> None:
        self._tls = tls
        self._most_bytes = most_bytes
        self._most_seconds = most_seconds
        self._timers = timers
        self.may_send: Callable[[], bool] = lambda: True
        self.response: requests.Response | None = None
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, ssl_context=self._tls, **options)

    def cert_verify(self, *arguments: Any) -> None:
        """The context holds the authorities to trust, and requests must add no others."""

    def _once_reached(self, body: bytes) -> Iterator[bytes]:
        if not self.may_send():
            raise _Withdrawn
        yield body

    def send(self, request: Any, *arguments: Any, **options: Any) -> requests.Response:
        request.headers.pop("Host", None)  # The library's lacks the port.
        if request.body:
            request.body = self._once_reached(request.body)
        self.response = response = super().send(request, *arguments, **options)
        all_blocks = response.iter_content

        def limited_blocks(*arguments: Any, **options: Any) -> Iterator[bytes]:
            size = 0
            for block in all_blocks(*arguments, **options):
                if (size := size + len(block)) > self._most_bytes:
                    raise PeerError("its answer is too large")
                yield block

        def cut_off() -> None:
            with suppress(OSError, ValueError, RuntimeError):  # It has ended.
                response.raw.shutdown()

        response.iter_content = limited_blocks  # type: ignore[method-assign]
        # A peer that answers drop by drop never lets a socket time out.
        timer = threading.Timer(self._most_seconds, cut_off)
        timer.daemon = True
        timer.start()
        self._timers.callback(timer.cancel)
        return response


def _listed(reply: Dataset, sequence: str, instance: str) -> Dataset | None:
    return next((each for each in reply.get(sequence, ()) if each.get("ReferencedSOPInstanceUID") == instance), None)


def _receipt(response: requests.Response, instance: str) -> Receipt:
    """Only a reply that lists the instance says that it has arrived: a proxy's login page is a 200 too."""
    with suppress(*_SIGNS_OF_A_WRONG_ANSWER):  # It is no reply of STOW-RS, and its status must do.
        content = response.json()
        reply = Dataset.from_json(content[0] if isinstance(content, list) else content)
        if (failure := _listed(reply, "FailedSOPSequence", instance)) is not None:
            reason = failure.get("FailureReason") or _CANNOT_UNDERSTAND
            # To C-STORE these are warnings, but here the object is listed as not stored.
            return Receipt(Delivered.REFUSED, f"status 0x{reason:04X}") if reason in WARNINGS else receipt_of(reason)
        if _listed(reply, "ReferencedSOPSequence", instance) is not None:
            return Receipt(Delivered.SENT)
    if response.status_code in _REFUSALS:
        return Receipt(Delivered.REFUSED, f"HTTP {response.status_code}")
    return Receipt(Delivered.PENDING, f"HTTP {response.status_code}, and the reply does not list the object")


@contextmanager
def _as_peer_errors() -> Iterator[None]:
    """The library's own messages hold the address, with its query."""
    try:
        yield
    except requests.HTTPError as error:
        assert error.response is not None
        raise PeerError(f"HTTP {error.response.status_code}") from error
    except _SIGNS_OF_A_WRONG_ANSWER as error:
        raise PeerError(f"no usable answer: {type(error).__name__}") from error


class WebPeer:
    """The address's own query goes with every request."""

    def __init__(self, address: str, settings: NodeSettings) -> None:
        self._address = address
        self._settings = settings
        logging.getLogger("dicomweb_client").setLevel(logging.CRITICAL + 1)  # Its messages quote what it was sent.

    @contextmanager
    def _client(self, fetches_images: bool = False) -> Iterator[tuple[Any, _Adapter]]:
        most_bytes = self._settings.max_upload_bytes if fetches_images else _LONGEST_REPLY_BYTES
        most_seconds = _LONGEST_FETCH_SECONDS if fetches_images else self._settings.timeout_seconds
        url = urlsplit(self._address)
        with requests.Session() as session, ExitStack() as timers:
            adapter = _Adapter(self._settings.tls(as_server=False), most_bytes, most_seconds, timers)
            session.mount(f"{url.scheme}://", adapter)
            session.trust_env = False
            session.max_redirects = 0  # Another host must get neither images nor a credential.
            session.params = dict(parse_qsl(url.query, keep_blank_values=True))
            session.headers["Accept"] = JSON_TYPE
            if url.username:
                session.auth = unquote(url.username), unquote(url.password or "")
            elif token := self._settings.bearer_token(self._address):
                session.headers["Authorization"] = f"Bearer {token}"
            client: Any = DICOMwebClient(
                shown(self._address).rstrip("/").removesuffix("/studies"),
                session,
                chunk_size=_BLOCK_BYTES if fetches_images else _NEVER_CHUNKED_BYTES,
                permissive_uid=True,
                timeout=(CONNECT_SECONDS, self._settings.timeout_seconds),
            )
            client.set_http_retry_params(retry=False)  # The outbox has its own pauses.
            yield client, adapter

    def store(self, datasets: Sequence[Dataset], may_send: Callable[[], bool]) -> Iterator[Receipt]:
        """One for each in turn. It ends early if `may_send` says no, which is asked once the peer is reached."""
        with self._client() as (client, adapter):
            adapter.may_send = may_send
            for dataset in datasets:
                adapter.response = None
                try:
                    client.store_instances([dataset])
                except _Withdrawn:
                    return
                except _SIGNS_OF_A_WRONG_ANSWER as error:
                    if adapter.response is None and isinstance(error, requests.ConnectionError):
                        raise PeerError("it cannot be reached") from error
                # The library drops the reply to a refusal, and takes any success for a delivery.
                yield NO_ANSWER if adapter.response is None else _receipt(adapter.response, dataset.SOPInstanceUID)

    def find(self, query: Dataset) -> list[Dataset]:
        """The studies or the series that fit. Raises `PeerError`."""
        elements = [each for each in query if each.keyword not in ("QueryRetrieveLevel", "SpecificCharacterSet")]
        fields = [each.keyword for each in elements if not each.value]
        with _as_peer_errors(), self._client() as (client, _):
            if query.QueryRetrieveLevel == "SERIES":  # The study's UID is in the path, and must not be a key too.
                found = client.search_for_series(str(query.StudyInstanceUID), fields=fields)
            else:
                filters = {each.keyword: each.value for each in elements if each.value}
                found = client.search_for_studies(fields=fields, search_filters=filters)
            return list(map(Dataset.from_json, found))

    def fetch(self, query: Dataset, on_instance: Callable[[bytes], object]) -> None:
        """Gives each file of a series to `on_instance`. Raises `PeerError`."""
        with _as_peer_errors(), self._client(fetches_images=True) as (client, adapter):
            for dataset in client.iter_series(str(query.StudyInstanceUID), str(query.SeriesInstanceUID), _ANY_SYNTAX):
                file = io.BytesIO()
                dataset.save_as(file)
                on_instance(file.getvalue())
            if adapter.response is not None and adapter.response.status_code == HTTPStatus.PARTIAL_CONTENT:
                raise PeerError("some images were not sent")
