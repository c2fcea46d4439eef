"""Train a model from a config."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, metavar="YAML")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.root=FOLDER")


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: runs/<the config's name>")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    existing("--overwrite", action="store_true", help="replace the run in DIR")
    parser.add_argument("--cross-validate", action="store_true", help="train every fold, and pool them into one FROC")


def run(args: Namespace) -> None:
    from nodulenet.io.config_file import load_config

    config = load_config(args.config, args.overrides)  # before torch, so that a slip shows at once

    from nodulenet.base.terminal import say
    from nodulenet.cli.printing import show_evaluation
    from nodulenet.training.runs import cross_validate, train

    is_own_config = args.resume and (args.config.parent / "log.jsonl").exists()
    output = args.output or (args.config.parent if is_own_config else Path("runs", args.config.stem))
    result = (cross_validate if args.cross_validate else train)(config, output, args.resume, args.overwrite)
    if os.environ.get("RANK", "0") == "0":
        show_evaluation(result) if isinstance(result, dict) else say(f"The model is {result}")
