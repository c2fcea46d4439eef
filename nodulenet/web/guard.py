"""Who may ask: this computer's own pages, or whoever has the token."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COOKIE = "nodulenet_token"
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
_HEADERS = {
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
    "content-security-policy": _POLICY,
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _refusal(status: int, reason: str) -> Response:
    return JSONResponse({"detail": reason}, status)


def _is_from_another_site(request: Request) -> bool:
    """A link to one of our pages may be followed from anywhere; the page is then out of that site's reach."""
    if (
        request.method == "GET"
        and request.headers.get("sec-fetch-dest") == "document"
        and request.url.path in ("/", "/view")
    ):
        return False
    origin = request.headers.get("origin")
    is_foreign = origin is not None and urlsplit(origin).netloc != request.headers.get("host")
    return is_foreign or request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.token = token

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(), (self.token or "").encode())

    def _own_answer(self, request: Request) -> Response | None:
        """None lets the request through."""
        if _is_from_another_site(request):
            return _refusal(403, "Requests from other sites are refused.")
        if self.token is None:
            # A site can point its own name at this computer, but cannot be called localhost.
            is_local = is_loopback(request.url.hostname or "")
            return None if is_local else _refusal(403, "Without a token, only localhost is served.")
        if request.method == "GET" and self._is_token(request.query_params.get("token", "")):
            response = RedirectResponse("/", 303)
            response.set_cookie(
                _COOKIE, self.token, httponly=True, samesite="lax", secure=request.url.scheme == "https"
            )
            return response
        offered = (request.headers.get("authorization", "").removeprefix("Bearer "), request.cookies.get(_COOKIE, ""))
        is_allowed = request.url.path == "/health" or any(map(self._is_token, offered))
        return None if is_allowed else _refusal(401, "Give the token: as `Authorization: Bearer`, or once as ?token=.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = {name for name, _ in message["headers"]}
                added = [
                    (name.encode(), value.encode()) for name, value in _HEADERS.items() if name.encode() not in own
                ]
                message["headers"] = [*message["headers"], *added]
            await send(message)

        await (self._own_answer(Request(scope)) or self.app)(scope, receive, send_with_headers)
