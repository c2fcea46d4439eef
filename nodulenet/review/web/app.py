"""The review app's routes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response

from nodulenet.core.about import NOTICE, __version__
from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.core.files import plain
from nodulenet.core.records import digest_of_bytes
from nodulenet.reporting.results.resources import MovedError
from nodulenet.review.acts import UNNAMED, ImplausibleError
from nodulenet.review.recalling import ClashError, Reader
from nodulenet.review.requests import Decision
from nodulenet.review.web.review_service import ReviewService
from nodulenet.review.web.viewing import described, outlined, plane_of, slice_numbers

_PACKAGE = Path(__file__).parents[2]
_STATIC = {
    path.name: path
    for folder in ("reporting/page", "review/web/static")
    for path in (_PACKAGE / folder).iterdir()
    if path.suffix in (".css", ".js")
}
# A stored page may hold anything, so it runs with no access to the app.
_SANDBOX = {"content-security-policy": "sandbox allow-scripts; frame-ancestors 'none'"}
_STATUSES = {LookupError: 404, ClashError: 409, MovedError: 410, UsageError: 400, NoduleNetError: 422, OSError: 507}
Rows = list[dict[str, Any]]


def _as_json(content: object, status: int = 200) -> Response:
    """In ASCII, since a path or a header may hold text that is not Unicode."""
    return Response(json.dumps(content, default=plain), status, media_type="application/json")


def _unless_known(request: Request, response: Response) -> Response:
    """Pages ask again and again, and are sent only what has changed."""
    response.headers["etag"] = f'"{digest_of_bytes(bytes(response.body))}"'
    is_known = request.headers.get("if-none-match") == response.headers["etag"]
    return Response(status_code=304) if is_known else response


def _answer_errors(app: FastAPI) -> None:
    def answer(status: int) -> Callable[[Request, Exception], Response]:
        return lambda request, error: _as_json({"detail": str(error)}, status)

    def answer_invalid(request: Request, error: Any) -> Response:
        """FastAPI's own answer repeats the input, which may be no valid text or number."""
        return _as_json(
            {"detail": [{key: each[key] for key in ("type", "loc", "msg")} for each in error.errors()]}, 422
        )

    for kind, status in _STATUSES.items():
        app.add_exception_handler(kind, answer(status))
    app.add_exception_handler(RequestValidationError, answer_invalid)


def result_file(path: Path) -> FileResponse:
    """An output, which is kept apart from the app."""
    return FileResponse(path, headers=_SANDBOX)


def review_app(review_service: ReviewService, with_states: Callable[[Rows], Rows] = lambda rows: rows) -> FastAPI:
    """`with_states` lets the service add what it knows to the worklist."""
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="nodulenet", version=__version__, description=NOTICE, docs_url=None, redoc_url=None)
    _answer_errors(app)

    def about(name: str, session: str, who: str = "") -> Response:
        reader = Reader(who or review_service.reviewer or UNNAMED, session)
        return _as_json(described(review_service.conclusion(name), reader) | {"reviewer": review_service.reviewer})

    @app.get("/", include_in_schema=False)
    def worklist_page() -> FileResponse:
        return FileResponse(_PACKAGE / "review/web/static/worklist.html")

    @app.get("/view", include_in_schema=False)
    def viewer_page() -> FileResponse:
        return FileResponse(_PACKAGE / "review/web/static/viewer.html")

    @app.get("/followup", include_in_schema=False)
    def followup_page() -> FileResponse:
        return result_file(review_service.results.followup_page())

    @app.get("/static/{name}", include_in_schema=False)
    def static_file(name: str) -> FileResponse:
        return FileResponse(_STATIC[name], media_type="text/css" if name.endswith(".css") else "text/javascript")

    @app.get("/api/scans")
    def list_scans(request: Request) -> Response:
        """A row for each scan in the results folder."""
        return _unless_known(request, _as_json(with_states(review_service.worklist())))

    @app.get("/api/scans/{name}")
    def get_scan(request: Request, name: str, session: str = "") -> Response:
        """A scan's geometry, and its findings as the decisions leave them."""
        return _unless_known(request, about(name, session))

    @app.get("/api/scans/{name}/slices")
    def get_slice_numbers(name: str) -> list[int]:
        """For each axial plane, the number that reports give it."""
        return slice_numbers(review_service.scan(name))

    @app.get("/api/scans/{name}/plane")
    def get_plane(
        name: str,
        axis: Annotated[int, Query(ge=0, le=2)],
        index: Annotated[int, Query(ge=0)],
        slab_mm: Annotated[float, Query(ge=0, le=50)] = 0,
        depths: bool = False,
    ) -> Response:
        """A plane's HU as little-endian 16-bit integers; with `slab_mm`, the maximum through a slab.

        With `depths`, the index of each maximum's plane follows.
        """
        return Response(
            plane_of(review_service.scan(name), axis, index, slab_mm, depths), media_type="application/octet-stream"
        )

    @app.post("/api/scans/{name}/decisions")
    def add_decision(name: str, decision: Decision) -> Response:
        """Stores a decision. The answer comes once it is on the disk.

        409 refuses one that rests on an old state, or else has the `outline` that needs `is_sure`.
        """
        try:
            review_service.decide(name, decision)
        except ImplausibleError as error:
            outline = outlined(error.nodule, review_service.conclusion(name).found.grid)
            return _as_json({"detail": str(error), "outline": outline}, _STATUSES[ClashError])
        return about(name, decision.session, decision.who)

    @app.post("/api/scans/{name}/decisions/several")
    def add_decisions(name: str, decisions: list[Decision]) -> Response:
        """Stores each in turn, as a page that is being closed needs. The answer says why any was refused."""
        refusals: list[str | None] = []
        for decision in decisions:
            try:
                review_service.decide(name, decision)
                refusals.append(None)
            except NoduleNetError as error:
                refusals.append(str(error))
        return _as_json(refusals)

    @app.get("/api/scans/{name}/files/{file}")
    def get_file(name: str, file: str, reviewed: bool = False) -> FileResponse:
        """One of a scan's result files, such as `nodules.json`."""
        return result_file(review_service.results.file(name, file, reviewed))

    return app
