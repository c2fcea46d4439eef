"""The node's own routes, beside the review app's: uploads, jobs, health and metrics."""

import hashlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from pydicom import Dataset

from nodulenet.core.errors import UsageError
from nodulenet.core.output_kinds import KINDS
from nodulenet.io.dicom.files import text_of
from nodulenet.io.volumes import volume_suffix
from nodulenet.reporting.results.reading import Progress
from nodulenet.reporting.tables import patient_of
from nodulenet.review.web.app import Rows, result_file, review_app
from nodulenet.service.inbox import FullError, is_date, one_header
from nodulenet.service.node import Node
from nodulenet.service.outbox import Delivered, Delivery
from nodulenet.service.peers import shown
from nodulenet.service.stow import blocks_of, store_instances
from nodulenet.service.studies import State, Study, Transfer

_MOST_JOBS_LISTED = 1000
_HEADERS_KEPT = 10_000
_ONE_FILE_FORMATS = (".nii.gz", ".nii", ".mha", ".nrrd")
_UPLOAD_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


class JobState(BaseModel):
    """How far a study has come."""

    id: str
    state: str = Field(description="waiting, processing, held, sending, done, refused, skipped or failed")
    message: str
    files: list[str] = Field(description="What `/api/jobs/{id}/files/{file}` gives.")
    undelivered: list[str] = Field(description="What a destination has not taken, and why.")


def _state(study: Study, undelivered: Sequence[Delivery]) -> str:
    """A study is done only once every destination has all of it."""
    if study.state != State.DONE or not undelivered:
        return study.state
    return "sending" if any(each.state == Delivered.PENDING for each in undelivered) else "refused"


def _problems(undelivered: Sequence[Delivery], destinations: Collection[str]) -> list[str]:
    def reason(delivery: Delivery) -> str:
        return delivery.message if delivery.destination in destinations else "it is no longer a destination"

    texts = (f"{shown(each.destination)}: {reason(each)} ({each.state})." for each in undelivered if reason(each))
    return list(dict.fromkeys(texts))


def _identity(header: Dataset, identify: bool) -> dict[str, Any]:
    """What a row shows of a study that has no result."""
    date = text_of(header, "StudyDate")
    shown = {"date": f"{date[:4]}-{date[4:6]}-{date[6:]}" if is_date(date) else None}
    if not identify:
        return shown
    patient = patient_of({"patient_id": text_of(header, "PatientID"), "patient_name": text_of(header, "PatientName")})
    return shown | {"patient": patient, "accession": text_of(header, "AccessionNumber")}


def _row(
    node: Node,
    study: Study,
    result: dict[str, Any] | None,
    undelivered: Sequence[Delivery],
    identity_of: Callable[[str, float], dict[str, Any]],
) -> dict[str, Any]:
    remarks = _problems(undelivered, node.destinations)
    has_failed = study.state in (State.FAILED, State.SKIPPED)
    can_be_retried = has_failed or bool(remarks)
    # An older result of the study must not pass for this one.
    row = result if result and (study.basis or not has_failed) else {"id": study.id}
    if not row.get("link"):
        row = row | identity_of(study.id, study.arrived)
    if has_failed or (study.state == State.WAITING and study.transfer == Transfer.UNFINISHED):
        remarks.append(study.message)
    if study.state == State.HELD and study.offered:
        remarks.append("A destination holds an earlier result, until this one is signed off.")
    if study.is_prior and row.get("review") == Progress.NOT_BEGUN:
        row = row | {"review": None}
    state = "fetched as a prior" if study.is_prior and study.state == State.DONE else _state(study, undelivered)
    return row | {
        "status": row.get("status", state) if state == State.DONE else state,
        "warnings": " ".join(filter(None, [*remarks, row.get("warnings")])),
        "retry": f"/api/jobs/{study.id}/retry" if can_be_retried else None,
    }


def _with_states(node: Node, identity_of: Callable[[str, float], dict[str, Any]], rows: Rows) -> Rows:
    undelivered = defaultdict(list)
    for delivery in node.outbox.undelivered():
        undelivered[delivery.study].append(delivery)
    results = {row["id"]: row for row in rows}
    joined = [
        _row(node, study, results.pop(study.id, None), undelivered[study.id], identity_of)
        for study in node.queue.studies()
    ]
    return joined + list(results.values())


def _files_of(node: Node, study: Study) -> dict[str, Path]:
    """By name, as the reader left them. The SEG and the SR are the destinations', while the node has them."""
    if study.state not in (State.DONE, State.HELD):
        return {}
    files = node.review_service.results.files(study.id, is_reviewed=True) or node.review_service.results.files(study.id)
    sent = [node.settings.state_folder / file for file in study.current.files] if study.current else []
    if sent and sent[0].exists():
        files = {name: path for name, path in files.items() if name not in KINDS["dicom"].files}
        files |= {path.name: path for path in sent if path.name in KINDS["dicom"].files}
    return files


def _suffix_of(filename: str) -> str:
    suffix = ".zip" if filename.lower().endswith(".zip") else volume_suffix(Path(filename))
    if suffix not in (".zip", *_ONE_FILE_FORMATS):
        raise UsageError(f"`filename` must end in .zip, for DICOM, or in {', '.join(_ONE_FILE_FORMATS)}.")
    return suffix


async def _upload(node: Node, request: Request, suffix: str) -> str:
    limit = node.settings.max_upload_bytes
    size = 0
    digest = hashlib.sha256()
    too_large = HTTPException(413, f"An upload may have {node.settings.max_upload_mb:g} MB.")
    if (stated := int(request.headers.get("content-length", 0))) > limit:
        raise too_large
    await run_in_threadpool(node.inbox.check_room, stated)
    with tempfile.TemporaryDirectory(dir=node.inbox.uploads) as folder:
        with open(Path(folder, "upload"), "wb") as file:
            async for block in blocks_of(request, node.settings.timeout_seconds):
                if (size := size + len(block)) > limit:
                    raise too_large
                digest.update(block)
                file.write(block)
            file.flush()
            await run_in_threadpool(os.fsync, file.fileno())
        return await run_in_threadpool(node.inbox.add_upload, Path(folder, "upload"), digest.hexdigest(), suffix)


def node_app(node: Node) -> FastAPI:
    """The review app, with the node's routes."""

    @lru_cache(_HEADERS_KEPT)
    def identity_of(study: str, arrived: float) -> dict[str, Any]:
        """It is read again when another image has `arrived`."""
        return _identity(one_header(node.settings, study), node.settings.identify)

    app = review_app(node.review_service, partial(_with_states, node, identity_of))
    app.add_exception_handler(
        FullError,
        lambda _, error: JSONResponse({"detail": str(error)}, HTTPStatus.SERVICE_UNAVAILABLE, {"Retry-After": "30"}),
    )

    def study_named(id: str) -> Study:
        study = node.queue.study(id)
        if study is None:
            raise LookupError("There is no such job.")
        return study

    def job_state(study: Study) -> JobState:
        undelivered = [each for each in node.outbox.of_study(study.id) if each.state != Delivered.SENT]
        return JobState(
            id=study.id,
            state=_state(study, undelivered),
            message=study.message.encode(errors="replace").decode(),
            files=list(_files_of(node, study)),
            undelivered=_problems(undelivered, node.destinations),
        )

    @app.get("/health")
    def health() -> dict[str, str]:
        """200 while the node can take scans; 503 while its disk or its queue is full, or its DICOM port is deaf."""
        node.inbox.check_room(0)
        if node.listener is None or not node.listener.is_accepting:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The DICOM port takes no connections.")
        return {"status": "ok"}

    @app.post("/dicom-web/studies")
    @app.post("/dicom-web/studies/{study}", include_in_schema=False)
    async def store(request: Request) -> JSONResponse:
        """STOW-RS."""
        return await store_instances(node.inbox, request)

    @app.get("/metrics")
    def metrics() -> Response:
        """For Prometheus."""
        return Response(node.monitor.metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/api/jobs", status_code=202, openapi_extra=_UPLOAD_BODY)
    async def add_job(
        request: Request, filename: Annotated[str, Query(description="Only its suffix counts.")] = "scan.zip"
    ) -> JobState:
        """The body is one scan: a zip of DICOM, or a volume file."""
        return await run_in_threadpool(get_job, await _upload(node, request, _suffix_of(filename)))

    @app.get("/api/jobs")
    def list_jobs() -> list[JobState]:
        """The newest thousand."""
        node.watcher.look()
        return [job_state(study) for study in node.queue.studies()[:_MOST_JOBS_LISTED]]

    @app.get("/api/jobs/{id}")
    def get_job(id: str) -> JobState:
        """One of them."""
        node.watcher.look()  # It must not say "done" of a result that a decision has just overtaken.
        return job_state(study_named(id))

    @app.get("/api/jobs/{id}/files/{file}")
    def get_job_file(id: str, file: str) -> FileResponse:
        """One of a finished job's `files`, such as `nodules.json`."""
        node.watcher.look()
        files = _files_of(node, study_named(id))
        if file not in files:
            raise LookupError("The job has no such file, or none yet.")
        return result_file(files[file])

    @app.post("/api/jobs/{id}/retry")
    def retry_job(id: str) -> JobState:
        """Takes the study up again, and sends what is not delivered."""
        node.queue.retry(study_named(id).id)
        node.monitor.log("retry", id)
        return job_state(study_named(id))

    return app
