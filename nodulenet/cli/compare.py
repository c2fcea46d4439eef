"""Match the nodules in each patient's scans over time, and measure their growth."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nodulenet.cli import predict
from nodulenet.core.about import NOTICE
from nodulenet.core.output_kinds import FOLLOWUP_PAGE

if TYPE_CHECKING:
    from nodulenet.comparison import Comparison


def add_arguments(parser: ArgumentParser) -> None:
    predict.add_arguments(parser)
    parser.add_argument(
        "--dates", metavar="D1,D2,...", help="the scans' dates, such as 2024-02-29, in the order of the scans"
    )


def show_comparison(comparison: "Comparison", output: Path) -> int:
    """Returns the exit status."""
    from nodulenet.cli.printing import show_followup, warn
    from nodulenet.core.terminal import say

    for followup in comparison.followups:
        show_followup(followup, comparison.track_offsets.get(followup.findings[-1].scan_id, 0))
    for warning in comparison.warnings:
        warn(warning)
    for failure in comparison.failures:
        say(f"error: {failure}", stderr=True)
    if comparison.followups:
        say(f"{NOTICE} Open {(output / FOLLOWUP_PAGE).resolve().as_uri()}")
    return int(bool(comparison.failures))


def run(args: Namespace) -> int:
    detector, options = predict.detector_and_options(args)

    from nodulenet.cli.printing import showing_progress, warn_of_numbered_ids
    from nodulenet.comparison import compare_batch

    with showing_progress() as progress:
        dates = args.dates.split(",") if args.dates else ()
        comparison = compare_batch(args.scans, args.output, detector, options, dates, progress)
    if options.name is None:
        warn_of_numbered_ids(comparison.outcomes)
    return show_comparison(comparison, args.output)
