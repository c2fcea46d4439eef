"""Check a config's data, and draw augmented patches with their labels."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.base.errors import UsageError
from nodulenet.cli.train import add_config_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("preview.png"), metavar="PNG", help="a file or a folder"
    )


def run(args: Namespace) -> None:
    from nodulenet.base.terminal import say
    from nodulenet.datasets import read_dataset
    from nodulenet.io.config_file import load_config
    from nodulenet.training.preview import draw_preview
    from nodulenet.training.runs import checked_data

    config = load_config(args.config, args.overrides)
    path = args.output / "preview.png" if args.output.is_dir() or not args.output.suffix else args.output
    if path.suffix.lower() != ".png":
        raise UsageError(f"{path}: the preview is a PNG. Give a .png file or a folder.")
    draw_preview(path, config, checked_data(config, read_dataset(config.data)))
    say(f"The patches are in {path}")
