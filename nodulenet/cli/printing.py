"""The tables that commands print."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from nodulenet.core.about import NOTICE
from nodulenet.core.terminal import console, printable, progress_bar, say
from nodulenet.core.words import counted, signed

if TYPE_CHECKING:
    from nodulenet.batch import Outcome
    from nodulenet.followup.tracks import FollowUp, Track


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left. No cell is read as markup."""
    columns = [
        Column(name, justify="left" if i < text_columns else "right", overflow="fold") for i, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    console().print(table)


@contextmanager
def showing_progress(shown: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of the stage, the scans done and their total."""
    with progress_bar(shown) as bar:
        task = bar.add_task("Looking for scans", total=None)

        def progress(stage: str, done: int, total: int) -> None:
            bar.update(task, description=printable(stage), completed=done, total=total)
            if bar.disable and total > 1 and stage.endswith((": reading", ": comparing")):
                say(f"[{done + 1}/{total}] {stage}", stderr=True)

        yield progress


def warn(text: str) -> None:
    """On standard error."""
    say(f"warning: {text}", stderr=True)


def warn_of_numbered_ids(outcomes: Iterable["Outcome"]) -> None:
    """If any input's name was taken."""
    if any(outcome.is_renamed for outcome in outcomes):
        advice = "For clearer ids, use --name '{parent}_{name}' or --name '{PatientID}_{StudyDate}'."
        warn(f"some inputs have the same name, and their ids got numbers. {advice}")


def _show_assessment(exam: Mapping[str, Any] | None) -> None:
    if exam:
        say(f"  {exam['name']}: {exam['category']} ({exam['row']}). {NOTICE}")
        for text in (*exam["for_the_reader"], f"Not assessed: {'; '.join(exam['not_judged'])}."):
            say(f"  {text}")


def _track_row(track: "Track", offset: int) -> list[object]:
    last = track.entries[-1]
    sizes = " > ".join(f"{entry.nodule.mean_diameter_mm:.1f}" if entry.nodule else "-" for entry in track.entries)
    gain = None
    doubling = None
    if growth := last.growth:
        low, high = map(signed, growth.volume_change_interval)
        gain = f"{signed(growth.volume_change_percent)} ({low} to {high})"
        basis = " (all scans)" if growth.doubling_scans > 2 else ""
        doubling = growth.doubling_days and f"{growth.doubling_days:.0f}{basis}"
    label, category = (last.nodule.label or None, last.nodule.category) if last.nodule else (None, None)
    return [offset + track.number, label, last.change, category, sizes, gain, doubling]


def show_followup(followup: "FollowUp", offset: int) -> None:
    """A row for each track, what changed first, numbered from `offset` on as in the files."""
    say(" > ".join(f"{findings.scan_id} ({day})" for findings, day in zip(followup.findings, followup.dates)))
    for warning in followup.warnings:
        say(f"  {warning}")
    for findings in followup.findings:
        for warning in (*findings.warnings, *findings.since_review):
            say(f"  {findings.scan_id}: {warning}")
    if followup.tracks:
        header = ("track", "nodule", "change", "category", "mean diameter, mm", "volume, %", "doubling, days")
        tracks = sorted(followup.tracks, key=lambda track: track.rank())
        show_table(header, [_track_row(track, offset) for track in tracks], text_columns=4)
    else:
        say("  No nodule was found in any of them.")
    _show_assessment(followup.findings[-1].assessment)
    say("")


def _nodule_row(nodule: dict[str, Any]) -> list[object]:
    return [
        nodule["label"],
        nodule.get("lobe") or nodule["lung"],
        nodule["type"],
        f"{nodule['probability']:.3f}",
        f"{nodule['diameter_mm']:.1f}",
        nodule["volume_mm3"],
        nodule["slice_number"],
        ", ".join(f"{value:.1f}" for value in nodule["center_mm"]),
    ]


def _show_outcome(outcome: "Outcome", where: str) -> None:
    found = counted(len(outcome.nodules), "nodule") if outcome.nodules else "no nodule found"
    origin = " (from an earlier run)" if outcome.reused else ""
    say(f"{outcome.id}: {found} at {where}{origin}")
    for message in outcome.messages:
        say(f"  {message}")
    if outcome.nodules:
        header = ("#", "site", "type", "prob.", "diam. mm", "mm3", "slice", "centre x, y, z (LPS mm)")
        show_table(header, map(_nodule_row, outcome.nodules), text_columns=3)
    for nodule in outcome.nodules:
        if nodule.get("category"):
            say(f"  Nodule {nodule['label']}: {nodule['category']} ({nodule['category_row']})")
    _show_assessment(outcome.assessment)
    say("")


def show_outcomes(outcomes: list["Outcome"], output: Path, threshold: float | None) -> None:
    """Each scan's findings, and then every status. `threshold` is None where points were given."""
    processed = [outcome for outcome in outcomes if outcome.count is not None]
    for outcome in processed:
        _show_outcome(outcome, "the given points" if threshold is None else f"threshold {threshold:.3g}")
    if len(outcomes) > 1:
        rows = [(outcome.id, outcome.status, outcome.count) for outcome in outcomes]
        show_table(("scan", "status", "nodules"), rows, text_columns=2)
        say("")
    if processed:
        say(f"Results are in {output}. {NOTICE}")


def show_evaluation(summary: dict[str, Any]) -> None:
    """From the content of `evaluation.json`."""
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
        "{scans} scans, {marks} predictions: {true_positives} true positives, {false_positives} false positives, "
        "{false_negatives} missed, {marks_on_excluded} on excluded findings, {double_detections} duplicates".format(
            **summary
        )
    )
    if summary.get("mean_dice") is not None:
        say(f"Mean Dice {summary['mean_dice']:.3f}; size bias {signed(summary['size_bias_mm'], 2)} mm")


def show_comparisons(comparisons: Iterable[Mapping[str, Any]]) -> None:
    """From the `comparisons` of `evaluation.json`."""
    from nodulenet.evaluation.summary import difference_in_words

    for paired in comparisons:
        say(f"\nFrom {paired['other']} to {paired['model']}: {difference_in_words(paired)}")
        rows = [
            (
                f"{each['false_positives_per_scan']:g}",
                signed(each["difference"], 3),
                " to ".join(signed(end, 3) for end in each["difference_interval"]),
                f"{each['p_value']:.3g}",
            )
            for each in paired["by_rate"]
        ]
        show_table(("FP/scan", "difference in sens.", "95%", "p"), rows)
