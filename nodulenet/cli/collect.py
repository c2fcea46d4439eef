"""Update every output in a results folder, including its tables and index.html."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.core.about import NOTICE
from nodulenet.core.output_kinds import INDEX


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a results folder")


def run(args: Namespace) -> int:
    from nodulenet.core.terminal import say
    from nodulenet.reporting.cohort import collect
    from nodulenet.reporting.outcome import Status

    outcomes = collect(args.folder)
    unreadable = [outcome for outcome in outcomes if outcome.error]
    for outcome in unreadable:
        say(f"error: {outcome.error}", stderr=True)
    nodules = sum(len(outcome.nodules) for outcome in outcomes)
    failed = sum(outcome.status == Status.FAILED for outcome in outcomes)
    say(f"Scans: {len(outcomes)}; failed: {failed}; nodules: {nodules}. {NOTICE}")
    say(f"Open {(args.folder / INDEX).resolve().as_uri()}")
    return int(bool(unreadable))
