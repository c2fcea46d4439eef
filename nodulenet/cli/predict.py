"""Find the nodules in CT scans."""

import os
import traceback
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nodulenet.allocator import long_lived
from nodulenet.core.errors import listing
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, KINDS

if TYPE_CHECKING:
    from nodulenet.batch import Options, Outcome
    from nodulenet.inference.detector import Detector


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "scans",
        nargs="+",
        metavar="SCAN",
        help="a DICOM folder, zip or file, a NIfTI, MetaImage or NRRD file, or a folder of scans",
    )
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the results")
    add(
        "--model",
        type=Path,
        action="append",
        metavar="FILE",
        help="a model file (default: the bundled model); repeat it for an ensemble",
    )
    add(
        "--views",
        type=int,
        choices=(1, 2, 4, 8),
        help="the number of mirrored views for test-time augmentation (default: the model's)",
    )
    point = parser.add_mutually_exclusive_group().add_argument
    point("--threshold", type=float, metavar="P", help="the lowest probability to report (default: the model's)")
    point(
        "--false-positives",
        type=float,
        metavar="N",
        help="use the threshold that gives about N false positives per scan, from 0.125 to 8",
    )
    add(
        "--write",
        default=",".join(DEFAULT_OUTPUTS),
        metavar="LIST",
        help=f"the files to write, from {', '.join(KINDS)} (default: %(default)s)",
    )
    add("--whole-volume", action="store_true", help="search outside the lungs too")
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N (default: auto)")
    add(
        "--precision",
        default="auto",
        metavar="P",
        help="the precision of the proposal stage: auto, float32, bfloat16, float16 or int8 (default: auto)",
    )
    add("--series", metavar="UID", help="the DICOM series to read (default: the best axial chest CT)")
    add(
        "--identify",
        action="store_true",
        help="include the patient's name and id in the tables, the JSON and the report",
    )
    add(
        "--guideline",
        choices=("lung-rads", "fleischner", "none"),
        help="assign each nodule and each scan a category by this guideline",
    )
    add(
        "--grading-threshold",
        type=float,
        metavar="P",
        help="the lowest probability that gets a guideline category and a Brock risk (default: the model's)",
    )
    add(
        "--patients",
        type=Path,
        metavar="CSV",
        help="a table of age, sex, family_history and emphysema by seriesuid or patient, for the Brock risk",
    )
    add(
        "--name",
        metavar="TEMPLATE",
        help="a template for the scans' ids, such as {parent}_{name} or {PatientID}_{StudyDate}",
    )


def predict_and_show(scans: list[str], output: Path, detector: "Detector", options: "Options", debug: bool) -> int:
    """Returns the exit status."""
    from nodulenet.batch import predict_batch
    from nodulenet.cli.printing import show_outcomes, showing_progress, warn, warn_of_numbered_ids
    from nodulenet.core.terminal import say
    from nodulenet.reporting.outcome import Status

    def on_failure(outcome: "Outcome") -> None:
        if debug:
            traceback.print_exception(outcome.error)
        say(f"error: {outcome.error if outcome.is_incomplete else outcome.messages[0]}", stderr=True)

    is_first = os.environ.get("RANK", "0") == "0"
    with showing_progress(is_first) as progress:
        outcomes = predict_batch(scans, output, detector, options, progress, on_failure, warn)
    if is_first:
        threshold = detector.threshold_for(options.threshold) if options.points is None else None
        show_outcomes(outcomes, output, threshold)
        if unused := [name for name in options.points or () if name not in {outcome.id for outcome in outcomes}]:
            warn(f"these scans have points, and were not given: {listing(unused)}.")
        if options.name is None:
            warn_of_numbered_ids(outcomes)
    return int(any(outcome.status == Status.FAILED or outcome.is_incomplete for outcome in outcomes))


def detector_and_options(args: Namespace) -> tuple["Detector", "Options"]:
    """What the arguments of `add_arguments` ask for."""
    with long_lived():
        from nodulenet.inference.detector import Detector
        from nodulenet.inference.ensemble import Ensemble
        from nodulenet.io.patients import read_patients
        from nodulenet.jobs.job import Options

    members = [
        Detector.load(path, args.device, precision=args.precision, views=args.views) for path in args.model or [None]
    ]
    detector = members[0] if len(members) == 1 else Ensemble(members)
    return detector, Options(
        threshold=detector.threshold_for(args.threshold, args.false_positives),
        write=args.write,
        whole_volume=args.whole_volume,
        series=args.series,
        identify=args.identify,
        name=args.name,
        guideline=args.guideline,
        grading_threshold=args.grading_threshold,
        patients=read_patients(args.patients) if args.patients else None,
        input_files=[args.patients] if args.patients else [],
    )


def run(args: Namespace) -> int:
    return predict_and_show(args.scans, args.output, *detector_and_options(args), args.debug)
