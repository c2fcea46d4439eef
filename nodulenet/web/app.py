"""The review app's routes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.responses import FileResponse, JSONResponse, Response

from nodulenet import NOTICE, __version__
from nodulenet.base.errors import NoduleNetError, UsageError
from nodulenet.core.output_kinds import FOLLOWUP_FILES, RESULT_FILES, REVIEWED
from nodulenet.review.store import MovedError
from nodulenet.web.desk import Decision, Desk
from nodulenet.web.viewing import described, plane_of, prior_of
from nodulenet.web.worklist import Worklist

_PACKAGE = Path(__file__).parents[1]
_STATIC = {
    path.name: path
    for folder in ("reporting/page", "web/static")
    for path in (_PACKAGE / folder).iterdir()
    if path.suffix in (".css", ".js")
}
# A stored page may hold anything, so it runs with no access to the app.
_SANDBOX = {"content-security-policy": "sandbox allow-scripts; frame-ancestors 'none'"}
Rows = list[dict[str, Any]]


def _as_json(content: object) -> Response:
    """In ASCII, since a path or a header may hold text that is not Unicode."""
    return Response(json.dumps(content), media_type="application/json")


def _answer_errors(app: FastAPI) -> None:
    def answer(status: int) -> Callable[[Request, Exception], Response]:
        return lambda request, error: JSONResponse({"detail": str(error).encode(errors="replace").decode()}, status)

    for kind, status in (
        (LookupError, 404),
        (MovedError, 410),
        (UsageError, 400),
        (NoduleNetError, 422),
        (OSError, 507),
    ):
        app.add_exception_handler(kind, answer(status))


def result_file(folder: Path, name: str) -> FileResponse:
    path = folder / name
    if name not in (*RESULT_FILES, *FOLLOWUP_FILES) or not path.is_file() or path.is_symlink():
        raise LookupError("There is no such file.")
    return FileResponse(path, headers=_SANDBOX)


def review_app(desk: Desk, with_states: Callable[[Rows], Rows] = lambda rows: rows) -> FastAPI:
    """`with_states` lets the service add what it knows to the worklist."""
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="nodulenet", version=__version__, description=NOTICE, docs_url=None, redoc_url=None)
    worklist = Worklist(desk.store.root)
    _answer_errors(app)

    @app.get("/", include_in_schema=False)
    def worklist_page() -> FileResponse:
        return FileResponse(_PACKAGE / "web/static/worklist.html")

    @app.get("/view", include_in_schema=False)
    def viewer_page() -> FileResponse:
        return FileResponse(_PACKAGE / "web/static/viewer.html")

    @app.get("/static/{name}", include_in_schema=False)
    def static_file(name: str) -> FileResponse:
        return FileResponse(_STATIC[name], media_type="text/css" if name.endswith(".css") else "text/javascript")

    @app.get("/api/scans")
    def list_scans() -> Response:
        """A row for each scan in the results folder."""
        return _as_json(with_states(worklist.rows()))

    @app.get("/api/scans/{name}")
    def get_scan(name: str) -> Response:
        """A scan's geometry, and its findings as the decisions leave them."""
        about = described(name, desk.review(name))
        return _as_json(about | {"reviewer": desk.reviewer, "prior": prior_of(desk.store.root, name)})

    @app.get("/api/scans/{name}/plane")
    def get_plane(
        name: str,
        axis: Annotated[int, Query(ge=0, le=2)],
        index: Annotated[int, Query(ge=0)],
        slab_mm: Annotated[float, Query(ge=0, le=50)] = 0,
    ) -> Response:
        """A plane's HU as little-endian 16-bit integers; with `slab_mm`, the maximum through a slab."""
        return Response(plane_of(desk.scan(name), axis, index, slab_mm), media_type="application/octet-stream")

    @app.post("/api/scans/{name}/decisions")
    def add_decision(name: str, decision: Decision) -> Response:
        """Stores a decision. The answer comes once it is on the disk."""
        desk.decide(name, decision)
        return _as_json(described(name, desk.review(name)))

    @app.get("/api/scans/{name}/files/{file}")
    def get_file(name: str, file: str, reviewed: bool = False) -> FileResponse:
        """One of a scan's result files, such as `nodules.json`."""
        folder = desk.store.folder(name)
        if reviewed and desk.store.is_stale(name):
            desk.store.refresh([name])
        return result_file(folder.parent / REVIEWED / name if reviewed else folder, file)

    return app
