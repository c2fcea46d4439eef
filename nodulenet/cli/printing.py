"""The tables that commands print."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from nodulenet import NOTICE
from nodulenet.base.terminal import console, printable, progress_bar, say

if TYPE_CHECKING:
    from nodulenet.followup.tracks import FollowUp, Track
    from nodulenet.jobs.batch import Outcome


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    columns = [
        Column(name, justify="left" if i < text_columns else "right", overflow="fold") for i, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    console().print(table)


@contextmanager
def showing_progress(shown: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    with progress_bar(shown) as bar:
        task = bar.add_task("Looking for scans", total=None)

        def progress(stage: str, done: int, total: int) -> None:
            bar.update(task, description=printable(stage), completed=done, total=total)
            if bar.disable and total > 1 and stage.endswith((": reading", ": comparing")):
                say(f"[{done + 1}/{total}] {stage}", stderr=True)

        yield progress


def _show_assessment(exam: Mapping[str, Any] | None) -> None:
    if exam:
        say(f"  {exam['name']}: {exam['category']} ({exam['row']}). {NOTICE}")
        for text in (*exam["for_the_reader"], f"Not judged: {'; '.join(exam['not_judged'])}."):
            say(f"  {text}")


def _track_row(track: "Track") -> list[object]:
    last = track.entries[-1]
    growth = track.entries[-1].growth
    sizes = " > ".join(f"{entry.nodule.mean_diameter_mm:.1f}" if entry.nodule else "-" for entry in track.entries)
    gain = growth and "{:+.0f} ({:+.0f} to {:+.0f})".format(
        growth.volume_change_percent, *growth.volume_change_interval
    )
    doubling = growth and growth.doubling_days and round(growth.doubling_days)
    return [track.number, last.change, last.nodule and last.nodule.category, sizes, gain, doubling]


def show_followup(followup: "FollowUp") -> None:
    say(" > ".join(f"{findings.scan_id} ({day})" for findings, day in zip(followup.findings, followup.dates)))
    for warning in (*followup.warnings, *(f"{f.scan_id}: {text}" for f in followup.findings for text in f.warnings)):
        say(f"  {warning}")
    if followup.tracks:
        header = ("track", "change", "category", "mean diameter, mm", "volume, %", "doubling, days")
        show_table(header, map(_track_row, sorted(followup.tracks, key=lambda track: track.rank())), text_columns=3)
    else:
        say("  No nodule was found in any of them.")
    _show_assessment(followup.findings[-1].assessment)
    say("")


def _nodule_row(nodule: dict[str, Any]) -> list[object]:
    centre = ", ".join(f"{value:.1f}" for value in nodule["center_mm"])
    sizes = [f"{nodule['diameter_mm']:.1f}", nodule["volume_mm3"]]
    return [
        nodule["label"],
        nodule["lung"],
        nodule["type"],
        f"{nodule['probability']:.3f}",
        *sizes,
        nodule["slice_number"],
        centre,
    ]


def show_outcomes(outcomes: list["Outcome"], output: Path, threshold: float | None) -> None:
    processed = [outcome for outcome in outcomes if outcome.count is not None]
    where = "the given points" if threshold is None else f"threshold {threshold:.3g}"
    for outcome in processed:
        count = len(outcome.nodules)
        found = f"{count} nodule{'s' * (count > 1)}" if count else "no nodule found"
        say(f"{outcome.id}: {found} at {where}" + " (from an earlier run)" * outcome.reused)
        for message in outcome.messages:
            say(f"  {message}")
        if count:
            header = ("#", "lung", "type", "prob.", "diam. mm", "mm3", "slice", "centre x, y, z (LPS mm)")
            show_table(header, map(_nodule_row, outcome.nodules), text_columns=3)
        for nodule in (nodule for nodule in outcome.nodules if nodule.get("category")):
            say(f"  Nodule {nodule['label']}: {nodule['category']} ({nodule['category_row']})")
        _show_assessment(outcome.assessment)
        say("")
    if len(outcomes) > 1:
        rows = [(o.id, o.status, o.count) for o in outcomes]
        show_table(("scan", "status", "nodules"), rows, text_columns=2)
        say("")
    if processed:
        say(f"Results are in {output}. {NOTICE}")


def show_evaluation(summary: dict[str, Any]) -> None:
    sizes = summary["by_size"]
    names = [f"{g['from_mm']}{'-' + str(g['below_mm']) if g['below_mm'] else '+'} mm\nn={g['nodules']}" for g in sizes]
    rows = []
    for index, rate in enumerate(summary["false_positives_per_scan"]):
        threshold = summary["thresholds"][index]
        (low, high) = summary["sensitivity_intervals"][index]
        overall = [f"{summary['sensitivities'][index]:.3f}", f"{low:.3f}-{high:.3f}", threshold and f"{threshold:.6g}"]
        rows.append([f"{rate:g}", *overall, *(f"{group['sensitivities'][index]:.3f}" for group in sizes)])
    show_table(("FP/scan", "sens.", "95%", "threshold", *names), rows)
    say("\nCPM {:.6f} (95% interval {:.3f} to {:.3f})".format(summary["cpm"], *summary["cpm_interval"]))
    say(
        "{scans} scans, {marks} marks: {true_positives} true positives, {false_positives} false positives, "
        "{false_negatives} missed, {marks_on_excluded} on excluded findings, {double_detections} doubles".format(
            **summary
        )
    )
