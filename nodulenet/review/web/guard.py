"""Who may ask: this computer's own pages, or whoever has the token."""

import hmac
import ipaddress
import re
import secrets
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from cachetools import LRUCache
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PAGES = ("/", "/view", "/followup")
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:]+)\]|(?P<name>[a-z0-9.-]+))(?::[0-9]+)?")
_MOST_SESSIONS = 1000
_OPEN_TO_ALL = ("/health", "/static/report.css")
_LONGEST_FORM_BYTES = 10_000
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'self'"
_HEADERS = {
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",  # With none, a browser hides the origin of our own forms too.
    "cache-control": "no-store",
    "content-security-policy": _POLICY,
}


def is_loopback(host: str) -> bool:
    """Whether only this computer can reach that name or address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _refusal(status: int, reason: str) -> Response:
    return JSONResponse({"detail": reason}, status)


def _is_same(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(), secret.encode())


def _names_loopback(request: Request) -> bool:
    host = _HOST.fullmatch(request.headers.get("host", "").lower())
    return host is not None and is_loopback(host["ipv6"] or host["name"])


def _own_page(path: str, query: str) -> str:
    """The address to go to after signing in. It is one of our pages, with no token in it."""
    kept = urlencode([(key, value) for key, value in parse_qsl(query) if key != "token"])
    return (f"{path}?{kept}" if kept else path) if path in _PAGES else "/"


def _sign_in_page(then: str, remark: str = "") -> Response:
    page = (Path(__file__).parent / "static/sign-in.html").read_text(encoding="utf-8")
    return HTMLResponse(Markup(page).format(then=then, remark=remark), HTTPStatus.UNAUTHORIZED)


def _is_from_another_site(request: Request) -> bool:
    """A link to one of our pages may be followed from anywhere; the page is then out of that site's reach."""
    if (
        request.method == "GET"
        and request.headers.get("sec-fetch-dest") == "document"
        and request.scope["path"] in _PAGES
    ):
        return False
    origin = request.headers.get("origin")
    is_foreign = origin is not None and urlsplit(origin).netloc != request.headers.get("host")
    return is_foreign or request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


def _cookie_name(request: Request) -> str:
    """Browsers share cookies among a host's ports, and two servers must not sign each other's readers out."""
    _, port = request.scope.get("server") or (None, None)
    return f"nodulenet_session_{port}"


class Guard:
    """Wraps an app. With a token, it also answers `/sign-in` and `/sign-out`.

    It reads the path from the ASGI scope, as the router does. `request.url` is built from the Host header.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.token = token
        # A session ends when its reader signs out, or when the server stops.
        self._sessions: LRUCache[str, bool] = LRUCache(_MOST_SESSIONS)

    def _is_token(self, text: str) -> bool:
        return _is_same(text, self.token or "")

    def _signed_in(self, request: Request, then: str) -> Response:
        session = secrets.token_urlsafe()
        self._sessions.pop(request.cookies.get(_cookie_name(request), ""), None)
        self._sessions[session] = True
        response = RedirectResponse(then, HTTPStatus.SEE_OTHER)
        is_secure = request.scope["scheme"] == "https"
        response.set_cookie(_cookie_name(request), session, httponly=True, samesite="lax", secure=is_secure)
        return response

    async def _sign_in(self, request: Request) -> Response:
        body = b""
        async for block in request.stream():
            body += block
            if len(body) > _LONGEST_FORM_BYTES:
                break
        form = dict(parse_qsl(body.decode(errors="replace")))
        path, _, query = form.get("then", "/").partition("?")
        if self._is_token(form.get("token", "").strip()):
            return self._signed_in(request, _own_page(path, query))
        return _sign_in_page(_own_page(path, query), "That is not the token.")

    def _is_token_in(self, query: str) -> bool:
        """In an address "+" stands for a space, but people paste a token as it is."""
        return any(
            self._is_token(dict(parse_qsl(each)).get("token", "")) for each in (query, query.replace("+", "%2B"))
        )

    async def _unless_signed_in(self, request: Request, path: str) -> Response | None:
        query = request.scope["query_string"].decode(errors="replace")
        session = request.cookies.get(_cookie_name(request), "")
        if (request.method, path) == ("POST", "/sign-in"):
            return await self._sign_in(request)
        if (request.method, path) == ("POST", "/sign-out"):
            self._sessions.pop(session, None)
            response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
            response.delete_cookie(_cookie_name(request))
            return response
        if request.method == "GET" and self._is_token_in(query):
            return self._signed_in(request, _own_page(path, query))
        if self._sessions.get(session) or self._is_token(
            request.headers.get("authorization", "").removeprefix("Bearer ")
        ):
            return None
        if path in _PAGES:
            return _sign_in_page(_own_page(path, query))
        return _refusal(HTTPStatus.UNAUTHORIZED, "Sign in, or give the token as `Authorization: Bearer`.")

    async def _own_answer(self, request: Request) -> Response | None:
        """None lets the request through."""
        path = request.scope["path"]
        if _is_from_another_site(request):
            return _refusal(HTTPStatus.FORBIDDEN, "Requests from other sites are refused.")
        # A site can point its own name at this computer, but cannot be called localhost.
        if self.token is None and not _names_loopback(request):
            return _refusal(HTTPStatus.FORBIDDEN, "Without a token, only localhost is served.")
        needs_token = self.token is not None and path not in _OPEN_TO_ALL
        if needs_token and (answer := await self._unless_signed_in(request, path)):
            return answer
        return JSONResponse({"has_token": self.token is not None}) if path == "/api/access" else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = {name for name, _ in message["headers"]}
                added = [
                    (name.encode(), value.encode()) for name, value in _HEADERS.items() if name.encode() not in own
                ]
                message["headers"] = [*message["headers"], *added]
            await send(message)

        answering = await self._own_answer(Request(scope, receive)) or self.app
        await answering(scope, receive, send_with_headers)
