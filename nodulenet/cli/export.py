"""Write the whole detector as one file that runs without nodulenet."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.allocator import long_lived


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="PATH")
    add("--model", type=Path, metavar="FILE", help="a model file (default: the bundled model)")
    formats = ("torchscript", "pt2", "onnx", "monai", "triton")
    add("--format", choices=formats, help="default: by the suffix, or else torchscript; the last two are folders")
    add("--findings", action="store_true", help="take voxels and an affine, and give findings and warnings")
    add("--all-outputs", action="store_true", help="return every output by name, such as calcified and pleura_mm")
    add("--native-ops", action="store_true", help="keep the compiled ops; their library must be loaded first")


def run(args: Namespace) -> None:
    from nodulenet.core.terminal import say
    from nodulenet.export import export_model

    with long_lived():
        agreement = export_model(args.output, args.model, args.format, args.native_ops, args.all_outputs, args.findings)
    say(f"Wrote {args.output}. In a process without nodulenet, {agreement}.")
    if args.native_ops:
        from nodulenet.ops import library

        say(f"Load this library before it: {library.PATHS['cpu']}")
