"""Who may ask: this computer's own pages, or whoever has the token."""

import hmac
import ipaddress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COOKIE = "nodulenet_token"
_PAGES = ("/", "/view")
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


def _sign_in_page(remark: str = "") -> Response:
    page = (Path(__file__).parent / "static/sign-in.html").read_text(encoding="utf-8")
    return HTMLResponse(page.replace("<!-- remark -->", remark), HTTPStatus.UNAUTHORIZED)


def _is_from_another_site(request: Request) -> bool:
    """A link to one of our pages may be followed from anywhere; the page is then out of that site's reach."""
    if request.method == "GET" and request.headers.get("sec-fetch-dest") == "document" and request.url.path in _PAGES:
        return False
    origin = request.headers.get("origin")
    is_foreign = origin is not None and urlsplit(origin).netloc != request.headers.get("host")
    return is_foreign or request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


class Guard:
    """Wraps an app. With a token, it also answers `/sign-in` and `/sign-out`."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.token = token
        # A cookie cannot hold every character, and need not give the token away.
        self._cookie = hmac.new((token or "").encode(), _COOKIE.encode(), "sha256").hexdigest()

    def _is_token(self, text: str) -> bool:
        return _is_same(text, self.token or "")

    def _signed_in(self, request: Request) -> Response:
        response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
        is_secure = request.url.scheme == "https"
        response.set_cookie(_COOKIE, self._cookie, httponly=True, samesite="lax", secure=is_secure)
        return response

    async def _sign_in(self, request: Request) -> Response:
        form = b""
        async for block in request.stream():
            form += block
            if len(form) > _LONGEST_FORM_BYTES:
                break
        offered = dict(parse_qsl(form.decode(errors="replace"))).get("token", "")
        return self._signed_in(request) if self._is_token(offered.strip()) else _sign_in_page("That is not the token.")

    def _has_token_in_address(self, request: Request) -> bool:
        """In an address "+" stands for a space, but people paste a token as it is."""
        queries = (request.url.query, request.url.query.replace("+", "%2B"))
        return any(self._is_token(dict(parse_qsl(query)).get("token", "")) for query in queries)

    async def _own_answer(self, request: Request) -> Response | None:
        """None lets the request through."""
        route = request.method, request.url.path
        if _is_from_another_site(request):
            return _refusal(HTTPStatus.FORBIDDEN, "Requests from other sites are refused.")
        # A site can point its own name at this computer, but cannot be called localhost.
        if self.token is None and not is_loopback(request.url.hostname or ""):
            return _refusal(HTTPStatus.FORBIDDEN, "Without a token, only localhost is served.")
        if route == ("GET", "/api/access"):
            return JSONResponse({"has_token": self.token is not None})
        if self.token is None or request.url.path in _OPEN_TO_ALL:
            return None
        if route == ("POST", "/sign-in"):
            return await self._sign_in(request)
        if route == ("POST", "/sign-out"):
            response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
            response.delete_cookie(_COOKIE)
            return response
        if request.method == "GET" and self._has_token_in_address(request):
            return self._signed_in(request)
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_token(bearer) or _is_same(request.cookies.get(_COOKIE, ""), self._cookie):
            return None
        if request.url.path in _PAGES:
            return _sign_in_page()
        return _refusal(HTTPStatus.UNAUTHORIZED, "Sign in, or give the token as `Authorization: Bearer`.")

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
