"""Show versions, and which compiled ops loaded."""

import json
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> None:
    import yaml

    from nodulenet.diagnostics.environment import environment

    report = json.dumps(environment())
    print(report if args.json else yaml.safe_dump(json.loads(report), sort_keys=False, width=1000).rstrip())
