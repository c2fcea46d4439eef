"""The `nodulenet` command. Each subcommand parses and calls; it imports torch only once it runs."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

from nodulenet import __version__
from nodulenet.allocator import keep_freed_memory
from nodulenet.cli import demo, evaluate, export, info, predict, preview, train, verify
from nodulenet.errors import NoduleNetError

_COMMANDS = (demo, predict, evaluate, train, preview, export, verify, info)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    description = "Finds lung nodules in chest CT. Research software, not a medical device."
    parser = argparse.ArgumentParser("nodulenet", description=description)
    parser.add_argument("--version", action="version", version=f"nodulenet {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="name", required=True)
    for command in _COMMANDS:
        subparser = subparsers.add_parser(
            command.__name__.split(".")[-1], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(command=command)
    for each in (parser, *subparsers.choices.values()):
        each.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help="show tracebacks")
    args, rest = parser.parse_known_args(argv, argparse.Namespace(debug=False))
    # Scans and overrides may stand on both sides of an option.
    many = getattr(args, "scans" if args.name == "predict" else "overrides", None)
    if rest and (many is None or any(word.startswith("-") for word in rest)):
        subparsers.choices[args.name].error(f"unrecognized arguments: {' '.join(rest)}")
    if many is not None:
        many += rest
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 a scan or a check failed, 2 wrong usage or config."""
    args = _parse(argv)
    try:
        return args.command.run(args) or 0
    except BrokenPipeError:
        return 1
    except (NoduleNetError, OSError, ImportError) as error:
        from nodulenet.terminal import say

        if args.debug:
            traceback.print_exc()
        say(f"error: {error}", stderr=True)
        return error.exit_status if isinstance(error, NoduleNetError) else 1
    except KeyboardInterrupt:
        return 130


def run(argv: Sequence[str] | None = None) -> None:
    """The process's entry point, which may tune the process as a library must not."""
    keep_freed_memory()
    status = main(argv)
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # Every file is closed by now, and tearing torch down takes a third of a second.
