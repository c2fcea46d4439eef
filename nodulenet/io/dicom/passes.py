"""Telling apart what one series may hold over the same stretch: phases, repeated passes, kernels, fields of view."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.io.dicom.frames import Acquisition, Frame, heights_of

ROUNDING_MM = 0.11  # Some archives write positions to one decimal.
_PAUSE_S = 4  # A longer one starts another pass.
_SHORTEST_PASS_SLICES = 4
_MOST_PASSES = 10  # Numbers that give more are in no order.
_STEP_CHANGE_MM = 0.25
_MIXED_SHARE = 0.2  # of steps that are nil, or change
_SHORTEST_MOVE_SHARE = 0.75  # of the move before it, within one pass
_LEAST_ADDED_STEPS = 0.9
_WIDTH_CLASS_MM = 10


class _Span(NamedTuple):
    """The heights that a pass covers, in mm."""

    low: float
    high: float


class _Rank(NamedTuple):
    """Sorts the longest pass first, then the widest, then that with most slices. The rest settles ties."""

    minus_length_mm: int
    minus_width_class: int
    minus_slices: int
    acquisition: Acquisition
    seconds: float


def usual_step(heights: np.ndarray) -> float:
    """The lower median of the gaps between distinct heights, in mm; 0 if all are at one place."""
    gaps = np.diff(np.sort(heights))
    gaps = np.sort(gaps[gaps > ROUNDING_MM])
    if not len(gaps):
        return 0.0
    return float(gaps[(len(gaps) - 1) // 2])


def _grouped(frames: list[Frame], keys: list[Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame, key in zip(frames, keys):
        groups[key].append(frame)
    return list(groups.values())


def _is_mixed(frames: list[Frame]) -> bool:
    """Whether slices repeat a place or alternate in their steps, as those of one pass do not."""
    gaps = np.diff(np.sort(heights_of(frames)))
    if len(gaps) <= _SHORTEST_PASS_SLICES:
        return False
    repeats = gaps[1:] <= ROUNDING_MM
    changes = np.abs(np.diff(gaps)) > _STEP_CHANGE_MM
    return bool(np.mean(repeats | changes) > _MIXED_SHARE)


def _by_time(frames: list[Frame]) -> list[list[Frame]]:
    times = sorted({frame.seconds for frame in frames})
    starts = [later for earlier, later in pairwise(times) if later - earlier > _PAUSE_S]
    return _grouped(frames, [int(np.searchsorted(starts, frame.seconds, "right")) for frame in frames])


def _by_repeated_numbers(frames: list[Frame], repeats: int) -> list[list[Frame]]:
    """Slices of one number at two places tell the passes apart only by which is lower."""
    ordered = [frames[index] for index in np.argsort(heights_of(frames), kind="stable")]
    twins = _grouped(ordered, [frame.number for frame in ordered])
    if any(np.ptp(heights_of(same)) <= ROUNDING_MM for same in twins if len(same) > 1):
        return [frames]
    return [[same[turn] for same in twins if turn < len(same)] for turn in range(repeats)]


def _by_runs(frames: list[Frame]) -> list[list[Frame]]:
    """In the order of their numbers, a pass ends where the slices turn back or stall."""
    ordered = sorted(frames, key=lambda frame: frame.number or 0)
    runs = [[ordered[0]]]
    last_move = 0.0
    for frame, move in zip(ordered[1:], np.diff(heights_of(ordered))):
        turns_back = move * last_move < 0
        stalls = abs(move) <= max(ROUNDING_MM, _SHORTEST_MOVE_SHARE * abs(last_move))
        if turns_back or stalls:
            runs.append([frame])
            last_move = 0.0
        else:
            runs[-1].append(frame)
            last_move = move
    return runs


def _by_numbering(frames: list[Frame]) -> list[list[Frame]]:
    """A second pass numbers its slices anew, or numbers on and starts its way again."""
    repeats = max(Counter(frame.number for frame in frames).values())
    return _by_repeated_numbers(frames, repeats) if repeats > 1 else _by_runs(frames)


def _are_clear(parts: list[list[Frame]]) -> bool:
    if len(parts) > _MOST_PASSES:
        return False
    return all(len(part) >= _SHORTEST_PASS_SLICES and not _is_mixed(part) for part in parts)


def _passes(frames: list[Frame]) -> list[list[Frame]]:
    passes = _grouped(frames, [frame.acquisition for frame in frames])
    passes = [part for whole in passes for part in _by_time(whole)]
    found = []
    for whole in passes:
        parts = _by_numbering(whole)
        found += parts if _are_clear(parts) else [whole]
    return found


def _beyond(frames: list[Frame], taken: list[_Span]) -> list[Frame]:
    """The slices of a pass that others do not cover; none if they would add less than a step."""
    heights = heights_of(frames)
    distances = np.full(len(frames), np.inf)
    for span in taken:
        distances = np.minimum(distances, np.maximum(span.low - heights, heights - span.high))
    if distances.max() < _LEAST_ADDED_STEPS * usual_step(heights):
        return []
    return [frame for frame, distance in zip(frames, distances) if distance > ROUNDING_MM]


def _rank(frames: list[Frame]) -> _Rank:
    first = frames[0]
    return _Rank(
        minus_length_mm=-round(np.ptp(heights_of(frames))),
        minus_width_class=-round(first.width_mm / _WIDTH_CLASS_MM),
        minus_slices=-len(frames),
        acquisition=first.acquisition,
        seconds=first.seconds,
    )


def _without_overlap(passes: list[list[Frame]]) -> list[Frame]:
    taken: list[_Span] = []
    kept: list[Frame] = []
    for frames in sorted(passes, key=_rank):
        if new := _beyond(frames, taken):
            kept += new
            heights = heights_of(frames)
            taken.append(_Span(heights.min(), heights.max()))
    return kept


def _check_unambiguous(places: list[list[Frame]]) -> None:
    """Where most places have two slices that nothing tells apart, those must be copies. One place is tried."""
    tied = [place for place in places if len(place) > 1 and place[0].order.ties_with(place[1].order)]
    if len(tied) <= len(places) / 2:
        return
    from nodulenet.io.dicom.pixels import read_plane

    first, second, *_ = tied[len(tied) // 2]
    if not np.array_equal(read_plane(first), read_plane(second)):
        raise ScanError(
            "its series has two different images at each position, and neither AcquisitionNumber, AcquisitionTime, "
            "ConvolutionKernel nor InstanceNumber tells them apart. Export one of them."
        )


def _one_for_each_place(frames: list[Frame]) -> list[Frame]:
    heights = heights_of(frames)
    places: list[list[Frame]] = []
    last = -np.inf
    for index in np.argsort(heights):
        if heights[index] - last > ROUNDING_MM:
            places.append([])
            last = heights[index]
        places[-1].append(frames[index])
    places = [sorted(place, key=lambda frame: frame.order) for place in places]
    _check_unambiguous(places)
    return [place[0] for place in places]


def one_pass(frames: list[Frame]) -> tuple[list[Frame], list[str]]:
    """The slices of a single volume in order, with warnings. Passes that follow each other are joined, never mixed."""
    passes = _passes(frames)
    joined = _without_overlap(passes)
    kept = _one_for_each_place(joined)
    warnings = []
    if len(joined) < len(frames):
        warnings.append(
            f"The series holds {len(passes)} acquisitions or reconstructions that overlap; there, the longest was used "
            f"({len(joined)} of {len(frames)} slices)."
        )
    if len(kept) < len(joined):
        warnings.append(f"{len(joined) - len(kept)} slices repeat the position of another, and were left out.")
    return kept, warnings
