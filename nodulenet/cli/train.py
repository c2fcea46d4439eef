"""Train a model from a config."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nodulenet.cli.evaluate import add_labels_argument

if TYPE_CHECKING:
    from nodulenet.core.config import Config


def add_config_arguments(parser: ArgumentParser) -> None:
    """As `preview` has them too."""
    parser.add_argument(
        "--config", type=Path, required=True, metavar="YAML", help="a training config, such as configs/starter.yaml"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="overrides for keys of the config, such as data.root=FOLDER"
    )
    add_labels_argument(parser)


def config_of(args: Namespace) -> "Config":
    """It takes no torch, so that a slip shows at once."""
    from nodulenet.io.config_file import load_config

    labels = [] if args.labels is None else [f"data.labels={args.labels}"]
    return load_config(args.config, [*args.overrides, *labels])


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="the folder for the run (default: runs/ and the config's name)"
    )
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="continue from the last checkpoint, if there is one")
    existing("--overwrite", action="store_true", help="replace the run in DIR")
    parser.add_argument(
        "--cross-validate", action="store_true", help="train every fold, and pool their predictions into one FROC curve"
    )


def run(args: Namespace) -> None:
    config = config_of(args)
    # torch's threads would spin between operators, on the cores that the data's workers need. It reads this on import.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    from nodulenet.cli.printing import show_evaluation
    from nodulenet.core.terminal import say
    from nodulenet.training.run_folder import RunFolder
    from nodulenet.training.runs import cross_validate, train

    is_own_config = args.resume and (args.config.parent / "log.jsonl").exists()
    output = args.output or (args.config.parent if is_own_config else Path("runs", args.config.stem))
    if args.overwrite and args.config.resolve() == (output / "config.yaml").resolve():
        RunFolder(output).keep_config()
    result = (cross_validate if args.cross_validate else train)(config, output, args.resume, args.overwrite)
    if os.environ.get("RANK", "0") == "0":
        show_evaluation(result) if isinstance(result, dict) else say(f"The model is {result}")
