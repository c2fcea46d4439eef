"""Check a config's data, and draw augmented patches with their labels."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.cli.train import add_config_arguments, config_of
from nodulenet.core.errors import UsageError
from nodulenet.core.files import replacing


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path(),
        metavar="PNG",
        help="the picture to write, or a folder for preview.png (default: .)",
    )


def run(args: Namespace) -> None:
    from nodulenet.core.output_manifests import tables_manifest
    from nodulenet.core.terminal import say
    from nodulenet.io.datasets import read_dataset
    from nodulenet.io.graph_file import with_graph_inlined
    from nodulenet.training.preview import draw_preview
    from nodulenet.training.runs import check_network, checked_data
    from nodulenet.training.starting_point import new_network

    config = with_graph_inlined(config_of(args))
    path = args.output / "preview.png" if args.output.is_dir() or not args.output.suffix else args.output
    if path.suffix.lower() != ".png":
        raise UsageError(f"{path}: the preview is a PNG. Give a .png file or a folder.")
    check_network(config)
    data = checked_data(config, read_dataset(config.data))
    new_network(config, data)  # What training would refuse is refused here too.
    is_named = path == args.output
    with replacing(path) if is_named else tables_manifest(path.parent).writing(path.name) as partial:
        draw_preview(partial, config, data)
    say(f"The patches are in {path}")
