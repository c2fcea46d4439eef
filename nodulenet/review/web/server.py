"""Running an app on a socket until the process is told to stop."""

import secrets
import signal
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.review.web.guard import Guard, is_loopback

_SHORTEST_TOKEN = 16
_NEW_TOKEN_BYTES = 24
_LOOK_SECONDS = 0.2


@dataclass(frozen=True)
class Address:
    """Where a server listens, and who may ask."""

    host: str = "127.0.0.1"
    port: int = 0  # 0 takes any that is free
    token: str | None = None  # By default, a new one is made.
    no_token: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def __post_init__(self) -> None:
        if self.no_token and not is_loopback(self.host):
            raise UsageError(f"Others can reach {self.host}, so it needs a token. Leave out --no-token.")
        if self.no_token and self.token is not None:
            raise UsageError("A token is set, and so is --no-token. Leave out one of them.")
        if self.token is not None and len(self.token) < _SHORTEST_TOKEN:
            raise UsageError(f"A token needs at least {_SHORTEST_TOKEN} characters.")


class Server:
    """It listens once it is made, and answers while it `run`s."""

    def __init__(self, app: ASGIApp, address: Address) -> None:
        new_token = None if address.token or address.no_token else secrets.token_hex(_NEW_TOKEN_BYTES)
        config = uvicorn.Config(
            Guard(app, address.token or new_token),
            log_level="warning",
            access_log=False,  # An address may hold a patient's id.
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=3,
            ssl_certfile=address.tls_cert,
            ssl_keyfile=address.tls_key,
        )
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            config.load()
            self._socket = socket.create_server((address.host, address.port), family=family)
        except (OSError, OverflowError) as error:
            raise NoduleNetError(f"Cannot listen on {address.host}:{address.port} ({error}).", "--port") from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server = uvicorn.Server(config)
        host = f"[{address.host}]" if family == socket.AF_INET6 else address.host
        scheme = "https" if address.tls_cert else "http"
        self.url = f"{scheme}://{host}:{self._socket.getsockname()[1]}/"
        if new_token:  # One that the user has set is never shown.
            self.url += f"?token={new_token}"

    def run(self, stopping: threading.Event) -> None:
        """Until `stopping` is set."""
        thread = threading.Thread(target=self._server.run, args=([self._socket],))
        thread.start()
        while thread.is_alive() and not stopping.wait(_LOOK_SECONDS):
            pass
        self._server.should_exit = True
        thread.join()


def stop_on_signals(stopping: threading.Event) -> None:
    """Ctrl-C and SIGTERM then set it."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
