"""Review a results folder in a browser."""

import os
import threading
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from nodulenet.core.errors import UsageError


def add_address_arguments(parser: ArgumentParser) -> None:
    """Those that `serve` has too."""
    add = parser.add_argument
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, metavar="N", help="the HTTP port, or 0 for any free one (default: 8080)")
    add(
        "--token",
        default=os.environ.get("NODULENET_TOKEN"),
        help="the token for signing in; NODULENET_TOKEN is a safer way to set it (default: a new one)",
    )
    add(
        "--no-token", action="store_true", default=None, help="need no token, which lets every user of this computer in"
    )


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a results folder")
    add_address_arguments(parser)
    parser.add_argument(
        "--reviewer", default="", metavar="NAME", help="the reader's name (default: the page asks for it)"
    )
    parser.add_argument(
        "--model", type=Path, metavar="FILE", help="the model that made the results, if the folder has no copy of it"
    )
    parser.set_defaults(host="127.0.0.1", port=8080)


def check_extra(*packages: str) -> None:
    """Raises `UsageError` unless these, and what any server needs, are installed."""
    if missing := [name for name in ("fastapi", "uvicorn", *packages) if find_spec(name) is None]:
        raise UsageError(f"This needs {' and '.join(missing)}: pip install 'nodulenet[serve]'")


def run(args: Namespace) -> None:
    check_extra()

    from nodulenet.review.web.app import review_app
    from nodulenet.review.web.review_service import ReviewService
    from nodulenet.review.web.server import Address, Server, stop_on_signals

    address = Address(args.host, args.port, args.token, bool(args.no_token))
    review_service = ReviewService(args.folder, args.reviewer, args.model)
    server = Server(review_app(review_service), address)
    stopping = threading.Event()
    stop_on_signals(stopping)
    print(f"Open {server.url} to review. Ctrl-C stops.", flush=True)  # unwrapped, so that it can be clicked
    server.run(stopping)
    review_service.close()
