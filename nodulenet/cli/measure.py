"""Outline and measure the nodule at each point of a table."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from nodulenet.cli import evaluate, predict


def add_arguments(parser: ArgumentParser) -> None:
    predict.add_arguments(parser)
    help = "a table of seriesuid, coordX, coordY, coordZ, in LPS mm"
    parser.add_argument("--points", type=Path, required=True, metavar="CSV", help=help)
    evaluate.add_columns_argument(parser)


def run(args: Namespace) -> int:
    from nodulenet.io.marks import read_point_columns, read_points

    points = read_points(args.points, args.columns)
    detector, options = predict.detector_and_options(args)
    columns = read_point_columns(args.points, args.columns)
    options = replace(options, points=points, point_columns=columns, input_files=[*options.input_files, args.points])
    return predict.predict_and_show(args.scans, args.output, detector, options, args.debug)
