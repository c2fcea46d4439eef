"""Score results by the LUNA16 rules, and show what was missed."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodulenet.core.errors import UsageError
from nodulenet.core.files import make_output_folder
from nodulenet.core.output_kinds import ERROR_FILES, EVALUATION_FILES, PREDICTIONS, STATUS
from nodulenet.core.output_manifests import tables_manifest

if TYPE_CHECKING:
    from nodulenet.evaluation.froc import Froc


def _columns(text: str) -> dict[str, str]:
    pairs = [[word.strip() for word in pair.split("=")] for pair in text.split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ArgumentTypeError("write OURS=THEIRS pairs with commas between, such as seriesuid=LNDbID,coordX=x")
    return {pair[0]: pair[1] for pair in pairs}


def add_columns_argument(parser: ArgumentParser) -> None:
    """As `measure` has it too."""
    parser.add_argument(
        "--columns",
        type=_columns,
        default={},
        metavar="OURS=THEIRS,...",
        help="map column names, as in seriesuid=LNDbID,coordX=x (names joined by + stand for their mean)",
    )


def add_labels_argument(parser: ArgumentParser) -> None:
    """As `train` and `preview` have it too."""
    parser.add_argument(
        "--labels", metavar="REGEX", help="a pattern for the names or values of the labels that are lesions"
    )


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "predictions",
        type=Path,
        nargs="+",
        metavar="RESULTS",
        help="a results folder, or a table of seriesuid, coordX, coordY, coordZ and probability; give several to "
        "compare them",
    )
    add("--data", type=Path, metavar="FOLDER", help="the labelled scans, in any layout that train reads")
    add_labels_argument(parser)
    add("--partly-labelled", action="store_true", help="only some lesions are labelled, so count no false positives")
    add(
        "--threshold",
        type=float,
        default=0.0,
        metavar="P",
        help="with --data, ignore predictions below this probability",
    )
    add("--annotations", type=Path, metavar="CSV", help="a table of the true nodules, in place of --data")
    add(
        "--excluded",
        type=Path,
        metavar="CSV",
        help="a table of findings that count neither as hits nor as false positives",
    )
    add("--scans", type=Path, metavar="LIST", help="the ids of the scans that were run, such as predict's status.csv")
    add(
        "--against",
        type=Path,
        action="append",
        default=[],
        metavar="RESULTS",
        help="another model's results, as if they were listed last",
    )
    add_columns_argument(parser)
    add(
        "-o", "--output", type=Path, metavar="DIR", help="the folder for the FROC curve, the figures and the error page"
    )
    add("--json", action="store_true", help="print JSON instead of a table")


def _comparison(curves: dict[str, "Froc"]) -> dict[str, Any]:
    from nodulenet.evaluation.summary import compare_models

    if len(curves) == 1:
        return {}
    compared = compare_models(curves)
    return {"against": compared["comparisons"][0], **compared}


def _named(results: list[Path], curves: list["Froc"]) -> dict[str, "Froc"]:
    """By the parts of their paths that tell them apart."""
    if len(results) == 1:
        return {"": curves[0]}
    paths = [os.path.abspath(path) for path in results]
    if len(set(paths)) < len(paths):  # Results may be compared with themselves, as a check.
        return {f"{number}: {path.name}": curve for number, (path, curve) in enumerate(zip(results, curves), 1)}
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return {os.path.relpath(path, shared): curve for path, curve in zip(paths, curves)}


def _against_data(args: Namespace, results: list[Path]) -> dict[str, Any]:
    from pydantic import ValidationError

    from nodulenet.cli.printing import showing_progress
    from nodulenet.core.config import DataConfig
    from nodulenet.evaluation.froc import Froc
    from nodulenet.jobs.analysis import analyse

    if not args.data.is_dir():
        raise UsageError(f"{args.data}: there is no such folder.", "--data")
    given = {name: getattr(args, name) for name in ("labels", "partly_labelled", "annotations", "excluded", "columns")}
    try:
        data = DataConfig(root=args.data, cases=args.scans, **given)
    except ValidationError as error:
        raise UsageError(f"'{args.labels}' is not a valid regular expression.", "--labels") from error
    with showing_progress() as progress:
        analyses = [analyse(path, data, args.threshold, progress) for path in results]
        seen = {name for analysis in analyses for name in analysis.seen.values()}
        analyses = [
            analysis if len(analysis.seen) == len(seen) else analyse(path, data, args.threshold, progress, seen)
            for path, analysis in zip(results, analyses)
        ]
    first = analyses[0]
    ids = [record.id for record in first.records.values()]
    curves = []
    for path, analysis in zip(results, analyses):
        outcomes = dict(zip((record.id for record in analysis.records.values()), analysis.froc.outcomes))
        if outcomes.keys() != set(ids):
            raise UsageError(f"{path} has results for other scans than {results[0]}.")
        curves.append(Froc([outcomes[name] for name in ids]))
    named = _named(results, curves)
    warnings = list(dict.fromkeys(warning for analysis in analyses for warning in analysis.warnings))
    summary = first.summary() | {"warnings": warnings} | _comparison(named)
    if args.output:
        first.write(args.output, summary, named)
    return summary


def _against_table(args: Namespace, results: list[Path]) -> dict[str, Any]:
    from nodulenet.evaluation.summary import SEEN_KEY, score_tables, summarise
    from nodulenet.jobs.analysis import seen_cases

    if args.labels or args.partly_labelled or args.threshold:
        raise UsageError("--labels, --partly-labelled and --threshold need --data.")
    tables = [path / PREDICTIONS if path.is_dir() else path for path in results]
    scans = args.scans or (results[0] / STATUS if results[0].is_dir() else None)
    checks = list(map(seen_cases, results))
    seen = sorted({name for check in checks for name in check.names})
    scored = [
        score_tables(table, args.annotations, args.excluded, scans, args.columns, set(tables) - {table}, seen)
        for table in tables
    ]
    named = _named(results, [each.froc for each in scored])
    warnings = list(dict.fromkeys(chain(*(each.warnings for each in scored), *(each.warnings for each in checks))))
    summary = summarise(scored[0].froc) | {"warnings": warnings, SEEN_KEY: seen} | _comparison(named)
    if args.output:
        from nodulenet.evaluation.froc_files import write_evaluation

        write_evaluation(tables_manifest(args.output), named, summary)
    return summary


def run(args: Namespace) -> None:
    from nodulenet.cli.printing import show_comparisons, show_evaluation, warn
    from nodulenet.core.terminal import say

    if not (args.data or args.annotations):
        raise UsageError("Give the labels: a folder with --data, or a table with --annotations.")
    results = [*args.predictions, *args.against]
    if args.output:
        make_output_folder(args.output)
        inputs = (*results, args.annotations, args.excluded, args.scans)
        tables_manifest(args.output).check_free([*EVALUATION_FILES, *(ERROR_FILES if args.data else ())], inputs)
    summary = (_against_data if args.data else _against_table)(args, results)
    for warning in summary["warnings"]:
        warn(warning)
    if summary["warnings"] and not (args.scans or args.data or results[0].is_dir()):
        say("--scans gives the list of scans.", stderr=True)
    if args.json:
        print(json.dumps(summary))
        return
    show_evaluation(summary)
    show_comparisons(summary.get("comparisons", ()))
    if args.data and args.output:
        say(f"Open {(args.output / 'errors.html').resolve().as_uri()}")
