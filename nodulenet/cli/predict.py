"""Find the nodules in CT scans."""

import os
import traceback
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nodulenet.base.allocator import long_lived
from nodulenet.base.errors import listing
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, KINDS

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector
    from nodulenet.jobs.batch import Options, Outcome


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "scans", nargs="+", metavar="SCAN", help="a DICOM folder, zip or file; NIfTI, MHD, MHA, NRRD; a folder of these"
    )
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="where the results go")
    add("--model", type=Path, metavar="FILE", help="a model file (default: the bundled model)")
    point = parser.add_mutually_exclusive_group().add_argument
    point("--threshold", type=float, metavar="P", help="the lowest probability to report (default: the model's)")
    point("--false-positives", type=float, metavar="N", help="the threshold for about N a scan, from 0.125 to 8")
    add(
        "--write",
        default=",".join(DEFAULT_OUTPUTS),
        metavar="LIST",
        help=f"of {','.join(KINDS)} (default: %(default)s)",
    )
    add("--whole-volume", action="store_true", help="search outside the lungs too")
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    add("--precision", default="auto", metavar="P", help="of screening: auto, float32, bfloat16 or float16")
    add("--series", metavar="UID", help="the DICOM series to read (default: the best axial chest CT)")
    add("--identify", action="store_true", help="name the patient in the tables, the JSON and report.html")
    add("--guideline", choices=("lung-rads", "fleischner"), help="give each nodule and scan its category")
    add("--name", metavar="TEMPLATE", help="for the ids, such as {parent}_{name} or {PatientID}_{StudyDate}")


def predict_and_show(scans: list[str], output: Path, detector: "Detector", options: "Options", debug: bool) -> int:
    from nodulenet.base.terminal import say
    from nodulenet.cli.printing import show_outcomes, showing_progress
    from nodulenet.jobs.batch import predict_batch
    from nodulenet.reporting.cohort import FAILED

    def on_failure(outcome: "Outcome") -> None:
        if debug:
            traceback.print_exception(outcome.error)
        say(f"error: {outcome.error if outcome.is_incomplete else outcome.messages[0]}", stderr=True)

    is_first = os.environ.get("RANK", "0") == "0"
    with showing_progress(is_first) as progress:
        outcomes = predict_batch(scans, output, detector, options, progress, on_failure)
    if is_first:
        show_outcomes(
            outcomes, output, None if options.points is not None else detector.threshold_for(options.threshold)
        )
        if unused := [name for name in options.points or () if name not in {outcome.id for outcome in outcomes}]:
            say(f"warning: these scans have points, and were not given: {listing(unused)}.", stderr=True)
        if options.name is None and any(outcome.is_renamed for outcome in outcomes):
            advice = "--name '{parent}_{name}' or --name '{PatientID}_{StudyDate}' gives ids that say whose they are."
            say(f"warning: some inputs have the same name, and their ids got numbers. {advice}", stderr=True)
    return int(any(outcome.status == FAILED or outcome.is_incomplete for outcome in outcomes))


def detector_and_options(args: Namespace) -> tuple["Detector", "Options"]:
    with long_lived():
        from nodulenet.inference.detector import Detector
        from nodulenet.jobs.job import Options

    detector = Detector.load(args.model, args.device, precision=args.precision)
    threshold = detector.threshold_for(args.threshold, args.false_positives)
    return detector, Options(
        threshold, args.write, args.whole_volume, args.series, args.identify, args.name, args.guideline
    )


def run(args: Namespace) -> int:
    return predict_and_show(args.scans, args.output, *detector_and_options(args), args.debug)
