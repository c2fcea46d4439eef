"""Several models as one detector, such as the folds of a cross-validation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, multimode
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nodulenet.core.brock import with_risks
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import TYPE_PROBABILITIES, Nodule
from nodulenet.core.nodule_outputs import BUILT_IN
from nodulenet.core.records import digest_of
from nodulenet.core.scan import Scan
from nodulenet.inference.detector import Detector, Progress
from nodulenet.io.scans import read_scan
from nodulenet.model.model_file import StoredModel


def _common(values: Sequence[Any]) -> Any:
    """The mean of numbers, or the commonest word; of equally common ones, the first."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return multimode(known)[0] if isinstance(known[0], str) else round(fmean(known), 4)


def _joined(views: Sequence[Nodule], members: int) -> Nodule:
    """From several members' nodules at one place. A member that finds nothing there scores it 0."""
    by_volume = sorted(views, key=lambda nodule: nodule.exact_volume_mm3)
    middle = by_volume[(len(views) - 1) // 2 : len(views) // 2 + 1]
    chosen = max(middle, key=lambda nodule: nodule.probability)
    # The solid core belongs to an outline and a type together.
    kind = _common([nodule.type for nodule in (chosen, *(each for each in views if each is not chosen))])
    chosen = min(
        (each for each in views if each.type == kind), key=lambda each: abs(each.volume_mm3 - chosen.volume_mm3)
    )
    names = dict.fromkeys(name for nodule in views for name in nodule.outputs)
    return replace(
        chosen,
        probability=sum(nodule.probability for nodule in views) / members,
        outputs={name: _common([nodule.outputs.get(name) for nodule in views]) for name in names},
        **{name: _common([getattr(nodule, name) for nodule in views]) for name in (*BUILT_IN, *TYPE_PROBABILITIES)},
    )


def _is_same(first: Nodule, second: Nodule) -> bool:
    return math.dist(first.center_mm, second.center_mm) < max(first.diameter_mm, second.diameter_mm) / 2


class Ensemble(Detector):
    """A finding's probability is the mean of the members', and its outline that of the median volume.

    Each member also scores what only the others have found. It is called as a `Detector` is.

    Args:
        members: The detectors, in any order.
    """

    def __init__(self, members: Sequence[Detector]) -> None:
        single = [each for member in members for each in (member.members if isinstance(member, Ensemble) else [member])]
        self.members: list[Detector] = sorted(single, key=lambda member: member.model.sha256)
        first = self.members[0]
        sha256 = digest_of([member.model.sha256 for member in self.members])
        super().__init__(
            replace(first.model, sha256=sha256, content=b""), first.device, first.asked_precision, first.views
        )
        self.grading_threshold = fmean(member.grading_threshold for member in self.members)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.members,)

    def embed(self, scan: Any, findings: Iterable[Nodule]) -> np.ndarray:
        """As a single model's, with the members' vectors side by side."""
        scan = read_scan(scan)
        nodules = findings if isinstance(findings, Findings) else list(findings)
        return np.concatenate([member.embed(scan, nodules) for member in self.members], 1)

    def stored_models(self) -> list[StoredModel]:
        """The members' models."""
        return [member.model for member in self.members]

    def threshold_for(self, threshold: float | None = None, false_positives: float | None = None) -> float:
        """The given threshold, or else the mean of the members' own."""
        return fmean(member.threshold_for(threshold, false_positives) for member in self.members)

    def _search(self, scan: Scan, threshold: float, whole_volume: bool, progress: Progress) -> Findings:
        # A mean reaches the threshold only if some member's probability does.
        found = [member(scan, threshold, whole_volume=whole_volume, progress=progress) for member in self.members]
        places: list[dict[int, Nodule]] = []
        marks = [(number, nodule) for number, findings in enumerate(found) for nodule in findings]
        for number, nodule in sorted(marks, key=lambda mark: -mark[1].probability):
            free = (views for views in places if number not in views)
            place = next((views for views in free if _is_same(next(iter(views.values())), nodule)), None)
            if place is None:
                places.append({number: nodule})
            else:
                place[number] = nodule
        for number, member in enumerate(self.members):
            if missed := [views for views in places if number not in views]:
                for nodule in member.measure(scan, [next(iter(views.values())).center_mm for views in missed]):
                    missed[nodule.label - 1][number] = nodule
        joined = [_joined(list(views.values()), len(self.members)) for views in places]
        kept: list[Nodule] = []
        for nodule in sorted(joined, key=lambda nodule: -nodule.probability):
            if nodule.probability >= threshold and not any(map(nodule.overlaps, kept)):
                kept.append(replace(nodule, label=len(kept) + 1, id=""))
        assert found[0].anatomy is not None
        return self._concluded(scan, found[0].anatomy, tuple(kept), threshold, whole_volume)

    def measure(self, scan: Any, points: ArrayLike, **options: Any) -> Findings:
        """As a single model's. A point has a nodule if any member finds one there."""
        found = [member.measure(scan, points, **options) for member in self.members]
        fullest = max(found, key=len)
        labels = sorted({nodule.label for findings in found for nodule in findings})
        views = [[nodule for findings in found for nodule in findings if nodule.label == label] for label in labels]
        measured = tuple(f"Point {label} was not" for label in labels)
        findings = replace(
            fullest.with_nodules(_joined(own, len(self.members)) for own in views),
            model_sha256=self.model.sha256,
            unmeasured=tuple(point for point in fullest.unmeasured if point.label not in labels),
            warnings=tuple(text for text in fullest.warnings if not text.startswith(measured)),
        )
        return with_risks(findings)
