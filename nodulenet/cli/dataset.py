"""Turn a results folder's reviews into a training set."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a results folder with reviews")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FOLDER", help="the folder for the training set"
    )
    parser.add_argument(
        "--model", type=Path, metavar="FILE", help="the model to fine-tune (default: the bundled model)"
    )


def run(args: Namespace) -> None:
    from nodulenet.core.terminal import say
    from nodulenet.core.words import counted
    from nodulenet.review.dataset import make_dataset

    summary = make_dataset(args.folder, args.output, args.model)
    for warning in summary.warnings:
        say(f"warning: {warning}", stderr=True)
    splits = list(summary.splits.values())
    training = counted(splits.count("train"), "scan")
    say(f"Wrote {training} to train on, and {splits.count('val')} to validate on. To fine-tune:")
    say("  " + shlex.join(["nodulenet", "train", "--config", str(summary.config), "-o", str(args.output / "run")]))
