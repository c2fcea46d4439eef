"""Export the detector as one file that runs without nodulenet."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.allocator import long_lived


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="PATH",
        help="the file to write, or the folder for monai and triton",
    )
    add("--model", type=Path, metavar="FILE", help="a model file (default: the bundled model)")
    formats = ("torchscript", "pt2", "onnx", "monai", "triton")
    add("--format", choices=formats, help="the format (default: from the file's suffix, or else torchscript)")
    add(
        "--findings",
        action="store_true",
        help="make the main function take voxels and an affine, and return findings and warnings",
    )
    add("--all-outputs", action="store_true", help="return every output by name, such as calcified and pleura_mm")
    add(
        "--native-ops",
        action="store_true",
        help="use the compiled operators; load their library before you load the exported file",
    )


def run(args: Namespace) -> None:
    from nodulenet.core.terminal import progress_bar, say
    from nodulenet.export import export_model

    with long_lived(), progress_bar(True) as bar:
        task = bar.add_task("", total=None)

        def progress(stage: str) -> None:
            bar.update(task, description=stage.capitalize())
            if bar.disable:
                say(f"{stage.capitalize()}...", stderr=True)

        options = args.model, args.format, args.native_ops, args.all_outputs, args.findings
        agreement = export_model(args.output, *options, progress)
    say(f"Wrote {args.output}. In a process without nodulenet, {agreement}.")
    if args.native_ops:
        from nodulenet.ops import library

        say(f"Load this library before it: {library.PATHS['cpu']}")
