"""Show the versions and the compiled operators, or a model's settings."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FILE",
        help="show the settings of this model file, or of the bundled model if FILE is 'bundled'",
    )


def run(args: Namespace) -> None:
    from nodulenet.diagnostics.environment import environment, model_card
    from nodulenet.io.yaml_text import yaml_text

    report = json.dumps(model_card(args.model) if args.model else environment())
    print(report if args.json else yaml_text(json.loads(report)).rstrip())
