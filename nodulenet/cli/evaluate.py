"""Score predictions by the LUNA16 rules: FROC and CPM."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from nodulenet.base.files import make_output_folder


def _columns(text: str) -> dict[str, str]:
    pairs = [[word.strip() for word in pair.split("=")] for pair in text.split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ArgumentTypeError("write OURS=THEIRS pairs with commas between, such as seriesuid=LNDbID,coordX=x")
    return {pair[0]: pair[1] for pair in pairs}


def add_columns_argument(parser: ArgumentParser) -> None:
    help = "the tables' own names, such as seriesuid=LNDbID,coordX=x; diameter_mm=w+h+d is the mean of a box's sides"
    parser.add_argument("--columns", type=_columns, default={}, metavar="OURS=THEIRS,...", help=help)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "predictions",
        type=Path,
        metavar="PREDICTIONS",
        help="a table of seriesuid, coordX, coordY, coordZ, probability",
    )
    add("--annotations", type=Path, required=True, metavar="CSV", help="the true nodules")
    add("--excluded", type=Path, metavar="CSV", help="findings that are neither hits nor false positives")
    add("--scans", type=Path, metavar="LIST", help="the ids of the scans that were run, such as predict's status.csv")
    add("--against", type=Path, metavar="CSV", help="other predictions for the same scans, to compare with")
    add_columns_argument(parser)
    add("-o", "--output", type=Path, metavar="DIR", help="write froc.png and evaluation.json here")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: Namespace) -> None:
    from nodulenet.base.terminal import say
    from nodulenet.cli.printing import show_evaluation
    from nodulenet.evaluation.summary import difference_in_words, paired_difference, score_tables, summarise

    tables = (args.annotations, args.excluded, args.scans, args.columns)
    froc, warnings = score_tables(args.predictions, *tables, args.against)
    for warning in warnings:
        say(f"warning: {warning}", stderr=True)
    if warnings and not args.scans:
        say("--scans gives the list of scans.", stderr=True)
    summary: dict[str, Any] = summarise(froc) | {"warnings": warnings}
    if args.against:
        summary["against"] = paired_difference(score_tables(args.against, *tables, args.predictions)[0], froc)
    if args.output:
        from nodulenet.reporting.froc_files import write_evaluation

        make_output_folder(args.output)
        write_evaluation(args.output, froc, summary)
    print(json.dumps(summary)) if args.json else show_evaluation(summary)
    if args.against and not args.json:
        say(f"From {args.against} to {args.predictions}: {difference_in_words(summary['against'])}")
