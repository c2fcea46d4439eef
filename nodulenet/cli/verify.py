"""Check that every way of running a network gives the same outputs and gradients."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.base.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source("--model", type=Path, metavar="FILE", help="a model file (default: the bundled model)")
    source("--config", type=Path, metavar="YAML", help="a training config; its network gets random weights")
    source("--graph", type=Path, metavar="JSON", help="a network as a JSON graph")
    add = parser.add_argument
    add("--inputs", type=Path, metavar="NPZ", help="the graph's inputs, by node id")
    add("--weights", type=Path, metavar="NPZ", help="the graph's weights, as ID.weight and so on (default: random)")
    add("--device", default="auto", metavar="D", help="the GPU to compare with the CPU, or cpu for none")
    add("--backends", metavar="LIST", help="of fallback,torchscript,compile,recompute,cuda,autocast-ops,autocast")
    add("--tolerance", type=float, default=1e-3, metavar="R", help="relative, for float32 (default: %(default)s)")
    add("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> int:
    if bool(args.graph) != bool(args.inputs) or (args.weights and not args.graph):
        raise UsageError("--graph needs --inputs; --inputs and --weights need --graph.")

    from nodulenet.base.terminal import say
    from nodulenet.diagnostics import subjects
    from nodulenet.diagnostics.consistency import verify

    if args.graph:
        module, calls = subjects.from_graph(args.graph, args.inputs, args.weights)
    else:
        module, calls = subjects.from_config(args.config) if args.config else subjects.from_model(args.model)
    backends = args.backends.split(",") if args.backends else None
    report = verify(module, *calls, backends=backends, device=args.device, tolerance=args.tolerance)
    print(json.dumps(report.as_dict(), allow_nan=False)) if args.json else say(str(report))
    return int(not report.ok)
