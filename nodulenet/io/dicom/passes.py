"""Telling apart what one series may hold over the same stretch: phases, repeated passes, kernels, fields of view."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import pairwise

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.io.dicom.frames import Frame, heights_of

ROUNDING_MM = 0.11  # Some archives write positions to one decimal.
_PAUSE_S = 4
_SHORTEST_PASS = 4


def usual_step(heights: np.ndarray) -> float:
    gaps = np.diff(np.sort(heights))
    gaps = np.sort(gaps[gaps > ROUNDING_MM])
    return float(gaps[(len(gaps) - 1) // 2]) if len(gaps) else 0.0


def _grouped(frames: list[Frame], keys: list[Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame, key in zip(frames, keys):
        groups[key].append(frame)
    return list(groups.values())


def _is_mixed(frames: list[Frame]) -> bool:
    """Whether slices repeat a place or alternate in their steps, as those of one pass do not."""
    gaps = np.diff(np.sort(heights_of(frames)))
    return len(gaps) > _SHORTEST_PASS and bool(
        np.mean((gaps <= ROUNDING_MM)[1:] | (np.abs(np.diff(gaps)) > 0.25)) > 0.2
    )


def _by_time(frames: list[Frame]) -> list[list[Frame]]:
    times = sorted({frame.seconds for frame in frames})
    starts = [later for earlier, later in pairwise(times) if later - earlier > _PAUSE_S]
    return _grouped(frames, [int(np.searchsorted(starts, frame.seconds, "right")) for frame in frames])


def _by_numbering(frames: list[Frame]) -> list[list[Frame]]:
    """A second pass numbers its slices anew, or numbers on and starts its way again."""
    most = max(Counter(frame.number for frame in frames).values())
    if most > 1:  # Slices of one number at two places tell the passes apart only by which is lower.
        ordered = [frames[index] for index in np.argsort(heights_of(frames), kind="stable")]
        twins = _grouped(ordered, [frame.number for frame in ordered])
        if any(np.ptp(heights_of(same)) <= ROUNDING_MM for same in twins if len(same) > 1):
            return [frames]
        return [[same[turn] for same in twins if turn < len(same)] for turn in range(most)]
    ordered = sorted(frames, key=lambda frame: frame.number or 0)
    runs = [[ordered[0]]]
    heading = 0.0
    for frame, move in zip(ordered[1:], np.diff(heights_of(ordered))):
        if move * heading < 0 or abs(move) <= max(ROUNDING_MM, 0.75 * abs(heading)):
            runs.append([])
        heading = move if runs[-1] else 0.0
        runs[-1].append(frame)
    return runs


def _passes(frames: list[Frame]) -> list[list[Frame]]:
    passes = _grouped(frames, [frame.acquisition for frame in frames])
    passes = [part for whole in passes for part in _by_time(whole)]
    found = []
    for whole in passes:
        parts = _by_numbering(whole)
        is_clear = len(parts) <= 10 and min(map(len, parts)) >= _SHORTEST_PASS and not any(map(_is_mixed, parts))
        found += parts if is_clear else [whole]
    return found


def _beyond(frames: list[Frame], taken: list[tuple[float, float]]) -> list[Frame]:
    """The slices of a pass that others do not cover; none if they would add less than a step."""
    heights = heights_of(frames)
    distances = np.min([np.maximum(low - heights, heights - high) for low, high in taken], 0, initial=np.inf)
    if np.max(distances) < 0.9 * usual_step(heights):
        return []
    return [frame for frame, distance in zip(frames, np.broadcast_to(distances, len(frames))) if distance > ROUNDING_MM]


def _without_overlap(passes: list[list[Frame]]) -> list[Frame]:
    def rank(frames: list[Frame]) -> tuple[object, ...]:
        length = np.ptp(heights_of(frames))
        first = frames[0]
        return -round(length), -round(first.width_mm / 10), -len(frames), first.acquisition, first.seconds

    taken: list[tuple[float, float]] = []
    kept: list[Frame] = []
    for frames in sorted(passes, key=rank):
        if new := _beyond(frames, taken):
            kept += new
            taken.append((heights_of(frames).min(), heights_of(frames).max()))
    return kept


def _check_unambiguous(places: list[list[Frame]]) -> None:
    tied = [place for place in places if len(place) > 1 and place[0].order[:2] == place[1].order[:2]]
    if 2 * len(tied) <= len(places):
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
