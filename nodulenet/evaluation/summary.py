"""Scoring a predictions table: the figures that `nodulenet evaluate` reports."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nodulenet.base.errors import DataError, listing
from nodulenet.base.files import StrPath
from nodulenet.evaluation.froc import MAX_MARKS, RATES, Froc, match_scan
from nodulenet.evaluation.intervals import of_difference, of_sensitivity
from nodulenet.io.marks import UNKNOWN_DIAMETER_MM, read_annotations, read_predictions
from nodulenet.io.tables import NO_ALIASES, Aliases, nearly_known, read_ids

SCHEMA_VERSION = 1
SEEN_KEY = "left_out_as_seen"  # of the scans that are not scored because the model has learnt from them
SIZE_EDGES_MM = (0, 6, 10, 20, np.inf)
ALL_SEEN = "the model has learnt from every one of these scans, so a score would mean nothing. Use other scans."
_MANY_MISSING_SHARE = 0.2  # of the scans


class ScoredTables(NamedTuple):
    """A curve, and warnings about the tables that it came from."""

    froc: Froc
    warnings: list[str]


def seen_warnings(names: Sequence[str]) -> list[str]:
    """A warning that names the scans that are left out because the model has learnt from them, if there are any."""
    return (
        [f"These scans are not scored, because the model has learnt from them: {listing(list(names))}."]
        if names
        else []
    )


def score_tables(
    predictions: StrPath,
    annotations: StrPath,
    excluded: StrPath | None = None,
    scans: StrPath | None = None,
    columns: Aliases = NO_ALIASES,
    beside: StrPath | None = None,
    seen: Collection[str] = (),
) -> ScoredTables:
    """Scores a table of predictions against one of nodules. `columns` give the tables' own names for ours.

    `beside` is a second table of predictions, whose scans are counted too, so that the two can be compared.
    `seen` names the scans that the model has learnt from, which are left out.
    """
    listed = read_ids(Path(scans), aliases=columns) if scans else []
    marks = read_predictions(Path(predictions), columns, listed)
    known = {*listed, *marks}
    if beside:
        known.update(read_predictions(Path(beside), columns, listed))
    nodules = read_annotations(Path(annotations), aliases=columns, known=known)
    ignored = read_annotations(Path(excluded), excluded=True, aliases=columns, known=known) if excluded else {}
    if not scans:
        listed = sorted({*known, *nodules})
    if scans and (failed := read_ids(Path(scans), ("status", "failed"), columns)):
        raise DataError(
            f"{scans}: these scans could not be processed: {listing(failed)}. Mend them, or remove their rows."
        )
    if foreign := sorted(set(marks) - set(listed)):
        raise DataError(
            f"{predictions}: it has predictions for scans that are not in {scans}: {listing(foreign)}. Mend either."
        )
    if lost := nearly_known([*nodules, *ignored], set(listed) if scans else set(marks)):
        raise DataError(
            f"{annotations}: these ids differ from a scan's only in leading zeros, letter case or a suffix: "
            f"{listing(lost)}. Mend them."
        )
    left_out = [name for name in listed if name in seen]
    listed = [name for name in listed if name not in seen]
    if left_out and not listed:
        raise DataError(f"{predictions}: {ALL_SEEN}")
    if not any(name in nodules for name in listed):
        raise DataError(
            f"{annotations}: none of the {len(listed)} scans has a nodule, so there is no sensitivity. Check the ids."
        )
    warnings = seen_warnings(left_out)
    if not scans:
        warnings.append(
            f"With no list of scans, the {len(listed)} scans that have a nodule or a prediction are counted. "
            "Any others would lower the false positives a scan."
        )
    if any(not nodule.has_size for own in nodules.values() for nodule in own):
        warnings.append(
            f"{annotations} has no diameters, so a mark hits within {UNKNOWN_DIAMETER_MM / 2:g} mm of a point."
        )
    if excluded and ignored.keys().isdisjoint(listed):
        warnings.append(
            f"The ignore list {excluded} names none of the scored scans, so it excluded nothing. Is it theirs?"
        )
    missing = sum(name not in marks for name in listed)
    if missing > _MANY_MISSING_SHARE * len(listed):
        warnings.append(
            f"{missing} of {len(listed)} scans have no prediction, so their nodules count as missed. Is one fold being "
            "scored against the whole list? List the scans that were run, and predict at a low threshold."
        )
    if crowded := sum(len(found) > MAX_MARKS for found in marks.values()):
        warnings.append(f"{crowded} scans have over {MAX_MARKS} marks; as in LUNA16, only their best count.")
    outcomes = [match_scan(marks.get(name, []), nodules.get(name, []), ignored.get(name, [])) for name in listed]
    return ScoredTables(Froc(outcomes), warnings)


def _by_size(froc: Froc) -> list[dict[str, Any]]:
    scores = np.concatenate([outcome.nodule_scores for outcome in froc.outcomes])
    diameters = np.concatenate([outcome.diameters for outcome in froc.outcomes])
    thresholds = [np.inf if threshold is None else threshold for threshold in froc.thresholds()]
    found = scores[:, None] >= thresholds
    groups = []
    for low, high in pairwise(SIZE_EDGES_MM):
        members = found[(diameters >= low) & (diameters < high)]
        if len(members):
            limits = {"from_mm": low, "below_mm": high if np.isfinite(high) else None}
            groups.append({**limits, "nodules": len(members), "sensitivities": members.mean(0).tolist()})
    return groups


def summarise(froc: Froc) -> dict[str, Any]:
    """The content of `evaluation.json`."""
    samples = froc.bootstrap()
    return {
        "schema_version": SCHEMA_VERSION,
        "cpm": froc.cpm,
        "cpm_interval": of_sensitivity(samples.mean(1), froc.cpm, froc.nodules).tolist(),
        "false_positives_per_scan": RATES,
        "sensitivities": froc.sensitivities().tolist(),
        "sensitivity_intervals": of_sensitivity(samples, froc.sensitivities(), froc.nodules).tolist(),
        "thresholds": froc.thresholds(),
        "by_size": _by_size(froc),
        "scans": len(froc.outcomes),
        "marks": sum(outcome.marks for outcome in froc.outcomes),
        "true_positives": froc.true_positives,
        "false_positives": froc.false_positives,
        "false_negatives": froc.false_negatives,
        "marks_on_excluded": sum(outcome.on_excluded for outcome in froc.outcomes),
        "double_detections": sum(outcome.doubles for outcome in froc.outcomes),
    }


def paired_difference(old: Froc, new: Froc) -> dict[str, Any]:
    """Compares the CPMs of two curves over the same scans. Both are drawn with the same bootstrap samples."""
    differences = new.bootstrap().mean(1) - old.bootstrap().mean(1)
    return {
        "other_cpm": old.cpm,
        "cpm": new.cpm,
        "difference_interval": of_difference(differences, new.cpm - old.cpm, new.nodules).tolist(),
    }


def difference_in_words(paired: dict[str, Any]) -> str:
    """One sentence from the result of `paired_difference`."""
    old = paired["other_cpm"]
    new = paired["cpm"]
    low, high = paired["difference_interval"]
    if low > 0:
        meaning = "better"
    elif high < 0:
        meaning = "worse"
    else:
        meaning = "no difference is shown"
    return f"CPM {old:.3f} to {new:.3f}, {new - old:+.3f} (95% interval {low:+.3f} to {high:+.3f}): {meaning}."
