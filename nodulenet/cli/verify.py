"""Check that eager, TorchScript, compiled and CUDA runs of a network agree."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nodulenet.core.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source("--model", type=Path, metavar="FILE", help="a model file (default: the bundled model)")
    source("--config", type=Path, metavar="YAML", help="a training config; its network gets random weights")
    source("--graph", type=Path, metavar="JSON", help="a network as a JSON graph")
    add = parser.add_argument
    add("--inputs", type=Path, metavar="NPZ", help="the graph's inputs, by node id")
    add("--weights", type=Path, metavar="NPZ", help="the graph's weights, as ID.weight and so on (default: random)")
    add("--device", default="auto", metavar="D", help="the GPU to compare with the CPU, or cpu to use none")
    add(
        "--backends",
        metavar="LIST",
        help="the back ends to check, from fallback, torchscript, compile, recompute, cuda, autocast-ops, "
        "autocast, findings (default: all)",
    )
    add(
        "--tolerance",
        type=float,
        default=1e-3,
        metavar="R",
        help="the relative tolerance for float32 (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> int:
    if bool(args.graph) != bool(args.inputs) or (args.weights and not args.graph):
        raise UsageError("--graph needs --inputs; --inputs and --weights need --graph.")

    from nodulenet.core.terminal import say
    from nodulenet.diagnostics import subjects
    from nodulenet.diagnostics.consistency import BACKENDS, verify
    from nodulenet.diagnostics.deviations import Report
    from nodulenet.export.check import FINDINGS_CHECK, findings_section

    if args.graph:
        module, calls = subjects.from_graph(args.graph, args.inputs, args.weights)
    else:
        module, calls = subjects.from_config(args.config) if args.config else subjects.from_model(args.model)
    has_model_file = not (args.graph or args.config)
    wanted = args.backends.split(",") if args.backends else [*BACKENDS, FINDINGS_CHECK]
    if args.backends and FINDINGS_CHECK in wanted and not has_model_file:
        raise UsageError(f"The check '{FINDINGS_CHECK}' needs a model file.")
    sections = []
    if backends := [name for name in wanted if name != FINDINGS_CHECK]:
        sections += verify(module, *calls, backends=backends, device=args.device, tolerance=args.tolerance).sections
    if FINDINGS_CHECK in wanted and has_model_file:
        sections.append(findings_section(args.model))
    report = Report(sections)
    print(json.dumps(report.as_dict(), allow_nan=False)) if args.json else say(str(report))
    return int(not report.ok)
