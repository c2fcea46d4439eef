"""What changed of one nodule, scan by scan. Each scan is compared with those of earlier days alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from nodulenet.core.grading import is_gradable
from nodulenet.core.nodule import Nodule
from nodulenet.core.shape import AXIAL, clearest_plane
from nodulenet.followup.growth import INTERVAL_SDS, OTHER_PROTOCOL, Change, Measurement, growth_over
from nodulenet.followup.guidelines.history import THICK_FROM_MM, Observation, tenths
from nodulenet.followup.tracks import Entry
from nodulenet.followup.visit import Visit

_CUT = "it reaches the edge of the scan, so its size is not compared"
_OTHER_MODEL = "its outlines come from different models, so its size is not compared; outline it again"
_ONLY_IN_A_TWIN = "only another scan of the same day shows it"


@dataclass(frozen=True)
class AssessedEntry:
    """An entry with its change, and what a guideline needs of it."""

    entry: Entry
    history: tuple[Observation, ...] = ()  # It ends with this scan's observation.
    is_gradable: bool = False  # here, or in an earlier scan


def _observation(measured: Measurement, entry: Entry, visits: Sequence[Visit]) -> Observation:
    alike = next(index for index, visit in enumerate(visits) if not visit.protocol.differences(measured.protocol))
    return replace(
        Observation.of(measured.nodule),
        day=measured.day.toordinal(),
        is_new=entry.change == Change.NEW,
        gains_volume=entry.change == Change.GROWING,
        is_type_unsure=measured.protocol.step_mm >= THICK_FROM_MM and not measured.nodule.is_confirmed,
        protocol=str(alike),
        error=tenths(INTERVAL_SDS * OTHER_PROTOCOL * measured.diameter_noise_mm),
    )


class _Past:
    """What the days so far have shown of the nodule."""

    def __init__(self) -> None:
        # One a day, since it was last absent. Only outlines of one model are compared; None is the scans' own model.
        self.series: dict[str | None, list[Measurement]] = {}
        self.history: dict[str | None, list[Observation]] = {}
        self.was_seen = False
        self.was_absent = False
        self.was_gradable = False
        self.uncovered_reason: str | None = None

    def plane_for(self, nodule: Nodule, model: str | None) -> str:
        """The plane of the last scan, unless the nodule is clearly larger in another that every scan shows."""
        earlier = [each.nodule for each in self.series.get(model, ())]
        if not earlier:
            return nodule.plane
        shared = {
            plane: axes
            for plane, axes in nodule.shape.axes_mm.items()
            if all(plane in each.shape.axes_mm for each in earlier)
        }
        return clearest_plane(shared, earlier[-1].plane if earlier[-1].plane in shared else AXIAL)

    def in_plane(self, plane: str, model: str | None) -> list[Measurement]:
        """The series, with each size taken in one plane."""
        return [replace(each, nodule=each.nodule.in_plane(plane)) for each in self.series.get(model, ())]

    def shown(self, entry: Entry, measured: Measurement, is_cut: bool, model: str | None) -> Entry:
        """The entry of a scan that shows the nodule."""
        margin = math.exp(INTERVAL_SDS * measured.volume_noise())
        volume = measured.nodule.exact_volume_mm3
        entry = replace(entry, volume_interval=(volume / margin, volume * margin))
        if self.series and model not in self.series:
            return replace(entry, change=Change.NOT_COVERED, remark=_OTHER_MODEL)
        if self.series:
            growth = growth_over([*self.in_plane(measured.nodule.plane, model), measured])
            if is_cut and growth.change != Change.GROWING:  # The part that is cut off can only add to growth.
                return replace(entry, change=Change.NOT_COVERED, remark=_CUT)
            return replace(entry, change=growth.change, growth=growth)
        if self.was_absent:
            return replace(entry, change=Change.NEW)
        if self.uncovered_reason:
            return replace(entry, change=Change.NOT_COVERED, remark=f"in the earlier scan, {self.uncovered_reason}")
        return replace(entry, change=Change.BASELINE)

    def not_shown(self, entry: Entry, twin_shows_it: bool) -> Entry:
        """The entry of a scan that does not."""
        if entry.change != Change.ABSENT or not self.was_seen:
            return entry
        if twin_shows_it:
            return replace(entry, change=Change.NOT_COVERED, remark=_ONLY_IN_A_TWIN)
        return replace(entry, change=Change.RESOLVED)


def _assess_day(past: _Past, day: Sequence[tuple[Entry, Visit]], visits: Sequence[Visit]) -> list[AssessedEntry]:
    """Assesses the scans of one day, and then adds that day to the past."""
    is_shown = any(entry.nodule for entry, _ in day)
    past.was_gradable |= any(entry.nodule and is_gradable(entry.nodule, visit.findings) for entry, visit in day)
    assessed = []
    whole: tuple[str | None, Measurement, Observation] | None = None
    for entry, visit in day:
        if entry.nodule is None:
            assessed.append(AssessedEntry(past.not_shown(entry, is_shown), is_gradable=past.was_gradable))
            continue
        model = visit.other_models.get(entry.nodule.id)
        nodule = entry.nodule.in_plane(past.plane_for(entry.nodule, model))
        measured = Measurement(nodule, visit.day, visit.protocol)
        is_cut = nodule.is_cut_by(visit.findings.grid.shape)
        entry = past.shown(replace(entry, nodule=nodule), measured, is_cut, model)
        observation = _observation(measured, entry, visits)
        before = zip(past.history.get(model, ()), past.in_plane(nodule.plane, model))
        history = (*(then.showing(each.nodule) for then, each in before), observation)
        assessed.append(AssessedEntry(entry, history, past.was_gradable))
        if not is_cut:
            whole = model, measured, observation

    if whole:
        model, measured, observation = whole
        past.series.setdefault(model, []).append(measured)
        past.history.setdefault(model, []).append(observation)
    if is_shown:
        past.was_seen = True
        past.was_absent = False
        past.uncovered_reason = "it reaches the edge, so its size is not compared"
    elif any(entry.change == Change.ABSENT for entry, _ in day):
        past.series.clear()
        past.history.clear()
        past.was_absent = True
    else:  # What is rejected or not covered may well be there, so the series goes on.
        past.uncovered_reason = day[-1][0].remark
    return assessed


def assess_changes(entries: Sequence[Entry], visits: Sequence[Visit]) -> list[AssessedEntry]:
    """Works out a track's changes. An entry without a nodule is `absent`, `rejected` or `not covered`."""
    past = _Past()
    days = groupby(zip(entries, visits), lambda pair: pair[1].day)
    return [_without_doubtful_change(each) for _, day in days for each in _assess_day(past, list(day), visits)]


def _without_doubtful_change(assessed: AssessedEntry) -> AssessedEntry:
    """A mark that is below the grading threshold is never reported as growing, new or resolved."""
    entry = assessed.entry
    is_announced = entry.change != Change.BASELINE and (entry.nodule or entry.change == Change.RESOLVED)
    if assessed.is_gradable or not is_announced:
        return assessed
    return replace(assessed, entry=replace(entry, change=Change.DOUBTFUL))
