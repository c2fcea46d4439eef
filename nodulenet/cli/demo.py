"""Run the bundled model on a generated chest phantom."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.cli.predict import predict_and_show


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("out/demo"), metavar="DIR", help="default: %(default)s"
    )


def run(args: Namespace) -> int:
    from nodulenet.batch import Options
    from nodulenet.inference.detector import Detector
    from nodulenet.phantom import make_phantom
    from nodulenet.reporting.nifti import write_nifti
    from nodulenet.terminal import say

    phantom, path = make_phantom(), args.output / "phantom.nii.gz"
    write_nifti(path, phantom.scan.hu, phantom.scan.grid)
    say(f"Generated {path}, with these nodules:")
    for centre, diameter in zip(phantom.centers_mm, phantom.diameters_mm):
        say("  {:4.1f} mm at {:.1f}, {:.1f}, {:.1f}".format(diameter, *centre))
    say("")
    status = predict_and_show([str(path)], args.output, Detector.load(), Options(), args.debug)
    for report in sorted(args.output.glob("phantom*/report.html"), key=lambda path: path.stat().st_mtime)[-1:]:
        say(f"Open the report: {report.resolve().as_uri()}")
    return status
