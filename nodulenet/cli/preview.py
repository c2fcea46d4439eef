"""Check a config's data, and draw augmented patches with their labels."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.cli.train import add_config_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("preview.png"), metavar="PNG", help="a file or a folder"
    )


def run(args: Namespace) -> None:
    from nodulenet.io.config_file import load_config
    from nodulenet.io.datasets import read_dataset
    from nodulenet.terminal import say
    from nodulenet.training.preview import draw_preview
    from nodulenet.training.runs import checked_data

    config = load_config(args.config, args.overrides)
    path = args.output if args.output.suffix.lower() == ".png" else args.output / "preview.png"
    draw_preview(path, config, checked_data(config, read_dataset(config.data)))
    say(f"The patches are in {path}")
