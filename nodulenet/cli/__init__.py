"""The `nodulenet` command. Each subcommand parses and calls; it imports torch only once it runs."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from nodulenet.allocator import keep_freed_memory
from nodulenet.cli import (
    collect,
    compare,
    dataset,
    demo,
    download,
    evaluate,
    export,
    info,
    measure,
    predict,
    preview,
    review,
    serve,
    train,
    verify,
)
from nodulenet.core.about import __version__
from nodulenet.core.errors import NoduleNetError

_SCAN_BYTES = 450 << 20  # less than any chest takes
_INTERRUPTED = 130  # the exit status that shells give after Ctrl-C
COMMANDS = {
    command.__name__.split(".")[-1]: command
    for command in (
        demo,
        predict,
        measure,
        compare,
        collect,
        review,
        serve,
        dataset,
        evaluate,
        download,
        train,
        preview,
        export,
        verify,
        info,
    )
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """A command has a parser of its own, since only that lets scans and overrides stand on both sides of an option."""
    listing = "\n".join(f"  {name:10}{command.__doc__}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "nodulenet",
        description="Finds lung nodules in chest CT. Research software, not a medical device.",
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nodulenet {__version__}")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the commands below")
    parser.add_argument("words", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS).required = False
    chosen = parser.parse_args(argv)

    command = COMMANDS[chosen.command]
    own = argparse.ArgumentParser(f"nodulenet {chosen.command}", description=command.__doc__)
    command.add_arguments(own)
    own.add_argument("--debug", action="store_true", help="show tracebacks")
    own.set_defaults(command=command, debug=chosen.debug)
    return own.parse_intermixed_args(chosen.words)


class _WarningPrinter(logging.Handler):
    """Prints the library's warnings as the commands print their own."""

    def emit(self, record: logging.LogRecord) -> None:
        from nodulenet.core.terminal import say

        say(f"warning: {record.getMessage()}", stderr=True)


_WARNINGS = _WarningPrinter(logging.WARNING)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 a scan or a check failed, 2 wrong usage or config."""
    args = _parse(argv)
    logging.getLogger("nodulenet").addHandler(_WARNINGS)
    try:
        return args.command.run(args) or 0
    except BrokenPipeError:
        return 1
    except (NoduleNetError, OSError, ImportError) as error:
        from nodulenet.core.terminal import say

        if args.debug:
            traceback.print_exc()
        flags = getattr(error, "flags", "")
        hint = f" (See {flags}.)" if flags else ""
        say(f"error: {error}{hint}", stderr=True)
        return error.exit_status if isinstance(error, NoduleNetError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def run(argv: Sequence[str] | None = None) -> None:
    """The process's entry point, which may tune the process as a library must not."""
    words = argv or sys.argv[1:]
    keep_freed_memory(_SCAN_BYTES if words[:1] == ["predict"] else 0)
    status = main(argv)
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # Every file is closed by now, and tearing torch down takes a third of a second.
