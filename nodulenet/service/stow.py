"""Taking images by STOW-RS."""

import asyncio
import io
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydicom import DataElement, Dataset
from pydicom.config import IGNORE
from pydicom.filereader import read_dataset, read_preamble
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.io.dicom.files import text_of
from nodulenet.service.dicomweb import JSON_TYPE
from nodulenet.service.inbox import FullError, Inbox, Shipment
from nodulenet.service.listener import CANNOT_UNDERSTAND

_PARTS_TYPE = 'multipart/related; type="application/dicom"'
_FILE_META_GROUP = 2


class _Parts:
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


async def blocks_of(request: Request, timeout_seconds: float) -> AsyncIterator[bytes]:
    """A request's body. A sender that falls silent is cut off."""
    blocks = request.stream()
    try:
        while block := await asyncio.wait_for(anext(blocks, b""), timeout_seconds):
            yield block
    except (asyncio.TimeoutError, ClientDisconnect) as error:
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "The body stopped coming.") from error


def _item(sop_class: str, instance: str, **values: Any) -> Dataset:
    """The reply, or an item of one of its sequences. The UIDs go back as they came, valid or not."""
    item = Dataset()
    for keyword, uid in (("ReferencedSOPClassUID", sop_class), ("ReferencedSOPInstanceUID", instance)):
        if instance:
            item.add(DataElement(keyword, "UI", uid, validation_mode=IGNORE))
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item


def _uids_in_file_meta(content: bytes) -> tuple[str, str]:
    """The class and the instance of an object that was refused, as far as they can be read."""
    file = io.BytesIO(content)
    try:
        read_preamble(file, force=False)
        meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP)
        return text_of(meta, "MediaStorageSOPClassUID"), text_of(meta, "MediaStorageSOPInstanceUID")
    except Exception:  # pydicom raises whatever the broken bytes lead to.
        return "", ""


async def store_instances(inbox: Inbox, request: Request) -> JSONResponse:
    """The reply is PS3.18's Store Instances Response. Its `RetrieveURL`s are empty, since the node serves no images."""
    shipment = Shipment(f"{request.client} {id(request)}")
    listed: dict[str, list[Dataset]] = defaultdict(list)

    def store(content: bytes) -> None:
        try:
            header = inbox.add_instance(content, shipment, request.path_params.get("study"))
        except FullError:
            raise
        except NoduleNetError as error:
            inbox.monitor.log("image refused", reason=str(error))
            sop_class, instance = _uids_in_file_meta(content)
            sequence = "FailedSOPSequence" if instance else "OtherFailuresSequence"
            listed[sequence].append(_item(sop_class, instance, FailureReason=CANNOT_UNDERSTAND))
        else:
            item = _item(header["SOPClassUID"], header["SOPInstanceUID"], RetrieveURL=None)
            listed["ReferencedSOPSequence"].append(item)

    parts = _Parts(request.headers.get("content-type", ""), store, inbox.settings.max_upload_bytes)
    async for block in blocks_of(request, inbox.settings.timeout_seconds):
        await run_in_threadpool(parts.write, block)
    parts.close()
    await run_in_threadpool(inbox.end, shipment)
    reply = _item("", "", RetrieveURL=None, **listed)
    status = HTTPStatus.OK if len(listed) == 1 else HTTPStatus.ACCEPTED
    status = status if "ReferencedSOPSequence" in listed else HTTPStatus.CONFLICT
    return JSONResponse(reply.to_json_dict(), status, media_type=JSON_TYPE)
