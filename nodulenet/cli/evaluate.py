"""Score results by the LUNA16 rules, and show what was missed."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from nodulenet.base.errors import UsageError
from nodulenet.base.files import make_output_folder
from nodulenet.core.output_kinds import ERROR_FILES, EVALUATION_FILES, PREDICTIONS, STATUS
from nodulenet.core.output_manifests import tables_manifest


def _columns(text: str) -> dict[str, str]:
    pairs = [[word.strip() for word in pair.split("=")] for pair in text.split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ArgumentTypeError("write OURS=THEIRS pairs with commas between, such as seriesuid=LNDbID,coordX=x")
    return {pair[0]: pair[1] for pair in pairs}


def add_columns_argument(parser: ArgumentParser) -> None:
    """As `measure` has it too."""
    help = "the tables' own names, such as seriesuid=LNDbID,coordX=x; diameter_mm=w+h+d is the mean of a box's sides"
    parser.add_argument("--columns", type=_columns, default={}, metavar="OURS=THEIRS,...", help=help)


def add_labels_argument(parser: ArgumentParser) -> None:
    """As `train` and `preview` have it too."""
    parser.add_argument("--labels", metavar="REGEX", help="which labels are lesions, by their names or values")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    marks = "a results folder, or a table of seriesuid, coordX, coordY, coordZ, probability"
    add("predictions", type=Path, metavar="RESULTS", help=marks)
    add("--data", type=Path, metavar="FOLDER", help="the labelled scans, in any layout that train takes")
    add_labels_argument(parser)
    add("--partly-labelled", action="store_true", help="only some lesions are labelled, so no mark counts as false")
    add("--threshold", type=float, default=0.0, metavar="P", help="with --data, leave out less probable marks")
    add("--annotations", type=Path, metavar="CSV", help="the true nodules")
    add("--excluded", type=Path, metavar="CSV", help="findings that are neither hits nor false positives")
    add("--scans", type=Path, metavar="LIST", help="the ids of the scans that were run, such as predict's status.csv")
    add("--against", type=Path, metavar="RESULTS", help="other predictions for the same scans, to compare with")
    add_columns_argument(parser)
    add("-o", "--output", type=Path, metavar="DIR", help="write the curve, the figures and the errors here")
    add("--json", action="store_true", help="print JSON instead of a table")


def _against_data(args: Namespace) -> dict[str, Any]:
    from pydantic import ValidationError

    from nodulenet.cli.printing import showing_progress
    from nodulenet.core.config import DataConfig
    from nodulenet.evaluation.summary import paired_difference
    from nodulenet.jobs.analysis import analyse

    if not args.data.is_dir():
        raise UsageError(f"{args.data}: there is no such folder.", "--data")
    given = {name: getattr(args, name) for name in ("labels", "partly_labelled", "annotations", "excluded", "columns")}
    try:
        data = DataConfig(root=args.data, cases=args.scans, **given)
    except ValidationError as error:
        raise UsageError(f"'{args.labels}' is no regular expression.", "--labels") from error
    with showing_progress() as progress:
        analysis = analyse(args.predictions, data, args.threshold, progress)
        if args.against:
            other = analyse(args.against, data, args.threshold, progress, list(analysis.seen.values()))
            if len(other.seen) > len(analysis.seen):
                analysis = analyse(args.predictions, data, args.threshold, progress, list(other.seen.values()))
        summary = analysis.summary()
        if args.against:
            if [record.id for record in other.records.values()] != [record.id for record in analysis.records.values()]:
                raise UsageError(f"{args.against} has results for other scans than {args.predictions}.", "--against")
            summary["against"] = paired_difference(other.froc, analysis.froc)
    if args.output:
        analysis.write(args.output, summary)
    return summary


def _against_table(args: Namespace) -> dict[str, Any]:
    from nodulenet.evaluation.summary import SEEN_KEY, paired_difference, score_tables, summarise
    from nodulenet.jobs.analysis import seen_cases

    if args.labels or args.partly_labelled or args.threshold:
        raise UsageError("--labels, --partly-labelled and --threshold need --data.")
    ours, theirs = (path / PREDICTIONS if path and path.is_dir() else path for path in (args.predictions, args.against))
    scans = args.scans or (args.predictions / STATUS if args.predictions.is_dir() else None)
    tables = (args.annotations, args.excluded, scans, args.columns)
    checks = [seen_cases(path) for path in (args.predictions, args.against) if path]
    seen = sorted({name for check in checks for name in check.names})
    froc, warnings = score_tables(ours, *tables, theirs, seen)
    warnings += dict.fromkeys(warning for check in checks for warning in check.warnings)
    summary: dict[str, Any] = summarise(froc) | {"warnings": warnings, SEEN_KEY: seen}
    if theirs:
        summary["against"] = paired_difference(score_tables(theirs, *tables, ours, seen).froc, froc)
    if args.output:
        from nodulenet.reporting.froc_files import write_evaluation

        write_evaluation(tables_manifest(args.output), froc, summary)
    return summary


def run(args: Namespace) -> None:
    from nodulenet.base.terminal import say
    from nodulenet.cli.printing import show_evaluation, warn
    from nodulenet.evaluation.summary import difference_in_words

    if not (args.data or args.annotations):
        raise UsageError("Give the labels: a folder with --data, or a table with --annotations.")
    if args.output:
        make_output_folder(args.output)
        inputs = (args.predictions, args.against, args.annotations, args.excluded, args.scans)
        tables_manifest(args.output).check_free([*EVALUATION_FILES, *(ERROR_FILES if args.data else ())], inputs)
    summary = _against_data(args) if args.data else _against_table(args)
    for warning in summary["warnings"]:
        warn(warning)
    if summary["warnings"] and not (args.scans or args.data or args.predictions.is_dir()):
        say("--scans gives the list of scans.", stderr=True)
    if args.json:
        print(json.dumps(summary))
        return
    show_evaluation(summary)
    if args.against:
        say(f"From {args.against} to {args.predictions}: {difference_in_words(summary['against'])}")
    if args.data and args.output:
        say(f"Open {(args.output / 'errors.html').resolve().as_uri()}")
