"""The node's own routes, beside the review app's: uploads, jobs, health and metrics."""

import hashlib
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from nodulenet.base.errors import UsageError
from nodulenet.core.output_kinds import FOLLOWUP_FILES, RESULT_FILES
from nodulenet.io.volumes import volume_suffix
from nodulenet.service import queue
from nodulenet.service.inbox import FullError
from nodulenet.service.node import Node
from nodulenet.web.app import Rows, result_file, review_app
from nodulenet.web.desk import Desk

_ONE_FILE_FORMATS = (".nii.gz", ".nii", ".mha", ".nrrd")
_UPLOAD_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


class JobState(BaseModel):
    id: str
    state: str = Field(description="waiting, processing, held, sending, done, skipped or failed")
    message: str
    files: list[str] = Field(description="What `/api/jobs/{id}/files/{file}` gives.")
    undelivered: list[str] = Field(description="What a destination has not taken, and why.")


def _state(study: dict[str, Any], undelivered: list[dict[str, Any]]) -> str:
    is_sending = study["state"] == queue.DONE and any(row["state"] == queue.PENDING for row in undelivered)
    return "sending" if is_sending else study["state"]


def _problems(undelivered: list[dict[str, Any]]) -> list[str]:
    return list(
        dict.fromkeys(
            f"{row['destination']}: {row['message']} ({row['state']})." for row in undelivered if row["message"]
        )
    )


def _with_states(node: Node, rows: Rows) -> Rows:
    undelivered = defaultdict(list)
    results = {row["id"]: row for row in rows}
    joined = []
    for row in node.queue.deliveries():
        undelivered[row["study"]].append(row)
    for study in node.queue.studies():
        row = results.pop(study["id"], {"id": study["id"]})
        problems = _problems(undelivered[study["id"]])
        has_no_result = study["state"] in (queue.FAILED, queue.SKIPPED)
        if has_no_result:  # An older result of the study must not pass for this one.
            row = {"id": study["id"], "status": study["state"], "warnings": study["message"]}
        retry = f"/api/jobs/{study['id']}/retry" if has_no_result or problems else None
        warnings = " ".join(filter(None, [*problems, row.get("warnings")]))
        joined.append(row | {"state": _state(study, undelivered[study["id"]]), "warnings": warnings, "retry": retry})
    return joined + list(results.values())


def _suffix_of(filename: str) -> str:
    suffix = ".zip" if filename.lower().endswith(".zip") else volume_suffix(Path(filename))
    if suffix not in (".zip", *_ONE_FILE_FORMATS):
        raise UsageError(f"`filename` must end in .zip, for DICOM, or in {', '.join(_ONE_FILE_FORMATS)}.")
    return suffix


async def _upload(node: Node, request: Request, suffix: str) -> str:
    limit = node.settings.max_upload_mb * 1e6
    size = 0
    digest = hashlib.sha256()
    too_large = HTTPException(413, f"An upload may have {node.settings.max_upload_mb:g} MB.")
    if (stated := int(request.headers.get("content-length", 0))) > limit:
        raise too_large
    await run_in_threadpool(node.inbox.check_room, stated)
    with tempfile.TemporaryDirectory(dir=node.inbox.uploads) as folder:
        with open(Path(folder, "upload"), "wb") as file:
            async for block in request.stream():
                if (size := size + len(block)) > limit:
                    raise too_large
                digest.update(block)
                file.write(block)
            file.flush()
            await run_in_threadpool(os.fsync, file.fileno())
        return await run_in_threadpool(node.inbox.add_upload, Path(folder, "upload"), digest.hexdigest(), suffix)


def node_app(node: Node, desk: Desk) -> FastAPI:
    app = review_app(desk, lambda rows: _with_states(node, rows))
    settings = node.settings
    app.add_exception_handler(
        FullError, lambda _, error: JSONResponse({"detail": str(error)}, 503, {"Retry-After": "30"})
    )

    def job_state(id: str) -> JobState:
        study = node.queue.study(id)
        if study is None:
            raise LookupError("There is no such job.")
        undelivered = [row for row in node.queue.deliveries(id) if row["state"] != queue.SENT]
        names = (*RESULT_FILES, *FOLLOWUP_FILES) if study["state"] in (queue.DONE, queue.HELD) else ()
        files = [name for name in names if (settings.output / id / name).exists()]
        message = study["message"].encode(errors="replace").decode()
        return JobState(
            id=id, state=_state(study, undelivered), message=message, files=files, undelivered=_problems(undelivered)
        )

    @app.get("/health")
    def health() -> dict[str, str]:
        """200 while the node can take scans, and 503 while its disk or its queue is full."""
        node.inbox.check_room(0)
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:
        """For Prometheus."""
        return Response(node.monitor.metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/api/jobs", status_code=202, openapi_extra=_UPLOAD_BODY)
    async def add_job(
        request: Request, filename: Annotated[str, Query(description="Only its suffix counts.")] = "scan.zip"
    ) -> JobState:
        """The body is one scan: a zip of DICOM, or a volume file."""
        return await run_in_threadpool(job_state, await _upload(node, request, _suffix_of(filename)))

    @app.get("/api/jobs")
    def list_jobs() -> list[JobState]:
        """The newest thousand."""
        return [job_state(study["id"]) for study in node.queue.studies()[:1000]]

    @app.get("/api/jobs/{id}")
    def get_job(id: str) -> JobState:
        return job_state(id)

    @app.get("/api/jobs/{id}/files/{file}")
    def get_job_file(id: str, file: str) -> FileResponse:
        """One of a finished job's `files`, such as `nodules.json`."""
        if file not in job_state(id).files:
            raise LookupError("The job has no such file, or none yet.")
        return result_file(settings.output / id, file)

    @app.post("/api/jobs/{id}/retry")
    def retry_job(id: str) -> JobState:
        """Takes the study up again, and sends what is not delivered."""
        node.queue.retry(job_state(id).id)
        node.monitor.log("retry", id)
        return job_state(id)

    return app
