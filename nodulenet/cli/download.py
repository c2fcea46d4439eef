"""Fetch public CT and its labels from the NCI Imaging Data Commons."""

import shlex
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from nodulenet.core.errors import UsageError
from nodulenet.io.collections import COLLECTIONS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "collections",
        nargs="+",
        choices=COLLECTIONS,
        metavar="COLLECTION",
        help=f"one or more of {', '.join(COLLECTIONS)}",
    )
    add("-o", "--output", type=Path, metavar="DIR", help="the folder to download into; run again to resume")
    add("--patients", type=int, metavar="N", help="download only the first N patients of each collection")
    add(
        "--series",
        type=Path,
        metavar="LIST",
        help="download only the CT series in this list of UIDs, or in this table's seriesuid column",
    )
    add("--dry-run", action="store_true", help="show the series, size and licence, and download nothing")


def run(args: Namespace) -> None:
    from nodulenet.core.terminal import progress_bar, say
    from nodulenet.core.words import counted
    from nodulenet.io.download import download, plan_download
    from nodulenet.io.tables import read_ids

    if not (args.output or args.dry_run):
        raise UsageError("Give a folder to download into.", "-o")
    if args.patients is not None and args.patients < 1:
        raise UsageError("The number of patients must be 1 or more.", "--patients")
    plan = plan_download(args.collections, args.patients, read_ids(args.series) if args.series else None)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(Counter(each.modality for each in plan).items()))
    patients = counted(len({each.patient for each in plan}), "patient")
    say(f"{len(plan):,} series ({kinds}) of {patients}: {sum(each.size_mb for each in plan) / 1000:,.2f} GB.")
    for doi, licence in sorted({(each.doi, each.licence) for each in plan}):
        say(f"Licence {licence}; cite https://doi.org/{doi}")
    missing_mb = sum(each.size_mb for each in plan if not (args.output and each.is_in(args.output)))
    if args.output:
        say(f"{missing_mb / 1000:,.2f} GB of that is not yet in {args.output}.")
    if args.dry_run:
        return
    with progress_bar() as bar:
        task = bar.add_task("Downloading, in MB", total=round(missing_mb))
        download(plan, args.output, lambda size_mb: bar.advance(task, size_mb))
    chosen = [COLLECTIONS[name] for name in args.collections]
    if any(collection.labels_id is not None for collection in chosen):
        partly = "" if all(collection.is_fully_labelled for collection in chosen) else " data.partly_labelled=true"
        say(f"Done. To train on it, add this to the command: {shlex.quote(f'data.root={args.output}')}{partly}")
    else:
        say("Done. These scans have no labels of lesions.")
