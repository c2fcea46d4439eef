"""Taking images by STOW-RS."""

import asyncio
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from nodulenet.core.errors import NoduleNetError
from nodulenet.service.dicomweb import FAILED, FAILURE_REASON, INSTANCE, JSON_TYPE, STORED, Parts
from nodulenet.service.inbox import FullError, Inbox, Shipment
from nodulenet.service.listener import CANNOT_UNDERSTAND

_CLASS = "00081150"


async def blocks_of(request: Request, timeout_seconds: float) -> AsyncIterator[bytes]:
    """A request's body. A sender that falls silent is cut off."""
    blocks = request.stream()
    try:
        while block := await asyncio.wait_for(anext(blocks, b""), timeout_seconds):
            yield block
    except (asyncio.TimeoutError, ClientDisconnect) as error:
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "The body stopped coming.") from error


def _element(vr: str, *values: object) -> dict[str, Any]:
    return {"vr": vr, "Value": list(values)}


async def store_instances(inbox: Inbox, request: Request) -> JSONResponse:
    """The reply lists each object as stored or as failed."""
    shipment = Shipment(f"{request.client} {id(request)}")
    listed: dict[str, list[dict[str, Any]]] = {STORED: [], FAILED: []}

    def store(content: bytes) -> None:
        try:
            header = inbox.add_instance(content, shipment)
        except FullError:
            raise
        except NoduleNetError as error:
            inbox.monitor.log("image refused", reason=str(error))
            listed[FAILED].append({FAILURE_REASON: _element("US", CANNOT_UNDERSTAND)})
        else:
            uids = {_CLASS: header["SOPClassUID"], INSTANCE: header["SOPInstanceUID"]}
            listed[STORED].append({tag: _element("UI", uid) for tag, uid in uids.items()})

    parts = Parts(request.headers.get("content-type", ""), store, inbox.settings.max_upload_bytes)
    async for block in blocks_of(request, inbox.settings.timeout_seconds):
        await run_in_threadpool(parts.write, block)
    parts.close()
    await run_in_threadpool(inbox.end, shipment)
    status = HTTPStatus.ACCEPTED if listed[FAILED] else HTTPStatus.OK
    reply = {tag: _element("SQ", *items) for tag, items in listed.items() if items}
    return JSONResponse(reply, status if listed[STORED] else HTTPStatus.CONFLICT, media_type=JSON_TYPE)
