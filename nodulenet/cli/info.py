"""Show versions and which compiled ops loaded, or a model's card."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--model", type=Path, metavar="FILE", help="show this model's card; `bundled` is the bundled one"
    )


def run(args: Namespace) -> None:
    import yaml

    from nodulenet.diagnostics.environment import environment, model_card

    report = json.dumps(model_card(args.model) if args.model else environment())
    print(report if args.json else yaml.safe_dump(json.loads(report), sort_keys=False, width=1000).rstrip())
