"""Run the bundled model on a synthetic chest CT, and on a synthetic follow-up."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nodulenet.cli.compare import show_comparison
from nodulenet.cli.predict import predict_and_show
from nodulenet.core.output_kinds import FOLLOWUP_FILES, TABLES

if TYPE_CHECKING:
    from nodulenet.core.scan import Scan
    from nodulenet.inference.detector import Detector


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("out/demo"),
        metavar="DIR",
        help="the folder for the results (default: %(default)s)",
    )


def _write_scan(path: Path, scan: "Scan") -> None:
    from nodulenet.core.output_manifests import tables_manifest
    from nodulenet.reporting.nifti import write_nifti

    with tables_manifest(path.parent).writing(path.name) as partial:
        write_nifti(partial, scan.hu, scan.grid)


def _follow_up(output: Path, detector: "Detector") -> int:
    from nodulenet.comparison import compare_batch
    from nodulenet.core.phantom import make_followup
    from nodulenet.core.terminal import say
    from nodulenet.jobs.job import Options

    scans = make_followup()[:2]
    paths = [output / f"{scan.id}.nii.gz" for scan in scans]
    for path, scan in zip(paths, scans):
        _write_scan(path, scan)
    say("\nA synthetic follow-up, in which one nodule doubles, one is stable, one resolves and one is new:")
    options = Options(guideline="lung-rads")
    return show_comparison(compare_batch(paths, output, detector, options, ["2024-01-15", "2024-07-15"]), output)


def run(args: Namespace) -> int:
    from nodulenet.batch import Options
    from nodulenet.core.output_manifests import tables_manifest
    from nodulenet.core.phantom import make_phantom
    from nodulenet.core.terminal import say
    from nodulenet.inference.detector import Detector

    tables_manifest(args.output).check_free([*TABLES, *FOLLOWUP_FILES])
    phantom = make_phantom()
    path = args.output / "phantom.nii.gz"
    _write_scan(path, phantom.scan)
    say(f"Generated {path}, with these nodules:")
    for centre, diameter in zip(phantom.centers_mm, phantom.diameters_mm):
        say("  {:4.1f} mm at {:.1f}, {:.1f}, {:.1f}".format(diameter, *centre))
    say("")
    detector = Detector.load()
    status = predict_and_show([str(path)], args.output, detector, Options(), args.debug)
    status |= _follow_up(args.output, detector)
    for report in sorted(args.output.glob("phantom*/report.html"), key=lambda path: path.stat().st_mtime)[-1:]:
        say(f"Open the report: {report.resolve().as_uri()}")
    return status
