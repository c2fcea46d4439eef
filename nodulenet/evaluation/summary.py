"""Scoring a predictions table: the figures that `nodulenet evaluate` reports."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nodulenet.core.errors import DataError, listing
from nodulenet.core.files import StrPath
from nodulenet.evaluation.froc import MAX_MARKS, RATES, Froc, match_scan
from nodulenet.evaluation.intervals import of_difference, of_sensitivity, p_value
from nodulenet.io.marks import UNKNOWN_DIAMETER_MM, read_annotations, read_predictions
from nodulenet.io.tables import NO_ALIASES, Aliases, nearly_known, read_ids

SCHEMA_VERSION = 1
SEEN_KEY = "left_out_as_seen"  # of the scans that are not scored because the model was trained on them
SIZE_EDGES_MM = (0, 6, 10, 20, np.inf)
ALL_SEEN = "the model was trained on every one of these scans, so a score would mean nothing. Use other scans."
_MANY_MISSING_SHARE = 0.2  # of the scans


class ScoredTables(NamedTuple):
    """A curve, and warnings about the tables that it came from."""

    froc: Froc
    warnings: list[str]


def seen_warnings(names: Sequence[str]) -> list[str]:
    """A warning that names the scans that are left out because the model was trained on them, if there are any."""
    return (
        [f"These scans are not scored, because the model was trained on them: {listing(list(names))}."] if names else []
    )


def score_tables(
    predictions: StrPath,
    annotations: StrPath,
    excluded: StrPath | None = None,
    scans: StrPath | None = None,
    columns: Aliases = NO_ALIASES,
    beside: Collection[StrPath] = (),
    seen: Collection[str] = (),
) -> ScoredTables:
    """Scores a table of predictions by the rules of LUNA16.

    Args:
        predictions: A table of `seriesuid`, `coordX`, `coordY`, `coordZ` in LPS millimetres, and `probability`.
        annotations: The true nodules, with `diameter_mm` in place of `probability`.
        excluded: Findings that count as neither hits nor false positives.
        scans: The ids of the scans that were run. Without it, scans with neither a nodule nor a mark are not counted.
        columns: The tables' own names for our columns, such as `{"seriesuid": "LNDbID"}`.
        beside: Other models' tables, whose scans are counted too, so that the curves can be compared.
        seen: The ids of scans that the model has learnt from, which are left out.

    Returns:
        The FROC curve, for `summarise`, and warnings about the tables.
    """
    listed = read_ids(Path(scans), aliases=columns) if scans else []
    marks = read_predictions(Path(predictions), columns, listed)
    known = {*listed, *marks}
    for other in beside:
        known.update(read_predictions(Path(other), columns, listed))
    nodules = read_annotations(Path(annotations), aliases=columns, known=known)
    ignored = read_annotations(Path(excluded), excluded=True, aliases=columns, known=known) if excluded else {}
    if not scans:
        listed = sorted({*known, *nodules})
    if scans and (failed := read_ids(Path(scans), ("status", "failed"), columns)):
        raise DataError(
            f"{scans}: these scans could not be processed: {listing(failed)}. Fix them, or remove their rows."
        )
    if foreign := sorted(set(marks) - set(listed)):
        raise DataError(
            f"{predictions}: it has predictions for scans that are not in {scans}: {listing(foreign)}. Check both."
        )
    if lost := nearly_known([*nodules, *ignored], set(listed) if scans else set(marks)):
        raise DataError(
            f"{annotations}: these ids differ from a scan's only in leading zeros, letter case or a suffix: "
            f"{listing(lost)}. Fix them."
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
            "Any others would lower the false positives per scan."
        )
    if any(not nodule.has_size for own in nodules.values() for nodule in own):
        warnings.append(
            f"{annotations} has no diameters, so a mark hits within {UNKNOWN_DIAMETER_MM / 2:g} mm of a point."
        )
    if excluded and ignored.keys().isdisjoint(listed):
        warnings.append(
            f"The ignore list {excluded} names none of the scored scans, so it excluded nothing. Check its ids."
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
    """The figures of a curve.

    Args:
        froc: The curve, as from `score_tables`.

    Returns:
        The content of `evaluation.json`: the CPM, and the sensitivity and threshold at each rate, with 95% intervals.
    """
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


def _difference(samples: np.ndarray, difference: float, nodules: int) -> dict[str, Any]:
    return {
        "difference": difference,
        "difference_interval": of_difference(samples, difference, nodules).tolist(),
        "p_value": p_value(samples, difference, nodules),
    }


def paired_difference(old: Froc, new: Froc) -> dict[str, Any]:
    """Compares two curves over the same scans, by drawing both with the same bootstrap samples.

    Args:
        old: The curve that is subtracted.
        new: The other curve, with its scans in the same order.

    Returns:
        Both CPMs, with their `difference`, its 95% `difference_interval` and its `p_value`; and under `by_rate`, the
        same three for the sensitivity at each number of false positives per scan.
    """
    samples = new.bootstrap() - old.bootstrap()
    differences = (new.sensitivities() - old.sensitivities()).tolist()
    return {
        "other_cpm": old.cpm,
        "cpm": new.cpm,
        **_difference(samples.mean(1), new.cpm - old.cpm, new.nodules),
        "by_rate": [
            {"false_positives_per_scan": rate, **_difference(own, difference, new.nodules)}
            for rate, own, difference in zip(RATES, samples.T, differences)
        ],
    }


def compare_models(curves: Mapping[str, Froc]) -> dict[str, Any]:
    """Compares any number of models on the same scans.

    Args:
        curves: By name, each model's curve, with the scans in the same order.

    Returns:
        `models`, with each one's `name` and `summarise`; and `comparisons`, with the `paired_difference` of each pair:
        the earlier `model` minus the later `other`.
    """
    return {
        "models": [{"name": name, **summarise(froc)} for name, froc in curves.items()],
        "comparisons": [
            {"model": name, "other": other, **paired_difference(curves[other], curves[name])}
            for name, other in combinations(curves, 2)
        ],
    }


def difference_in_words(paired: Mapping[str, Any]) -> str:
    """One sentence from the result of `paired_difference`."""
    old = paired["other_cpm"]
    new = paired["cpm"]
    low, high = paired["difference_interval"]
    if low > 0:
        meaning = "better"
    elif high < 0:
        meaning = "worse"
    else:
        meaning = "the difference is not significant"
    uncertainty = f"95% interval {low:+.3f} to {high:+.3f}, p = {paired['p_value']:.3g}"
    return f"the CPM goes from {old:.3f} to {new:.3f}, by {new - old:+.3f} ({uncertainty}): {meaning}."
