"""Turning what an earlier release kept only in its tables into facts, before those tables are derived anew."""

from pathlib import Path

from nodulenet.core.records import digest_of
from nodulenet.reporting.results import legacy
from nodulenet.reporting.results.adding import join_patient
from nodulenet.reporting.results.attempts import Attempts
from nodulenet.reporting.results.catalogue import CaseEntry, Catalogue
from nodulenet.reporting.results.records import patient_link


def _adopt_comparison(comparison: legacy.OldComparison, entries: dict[str, CaseEntry]) -> None:
    records = {name: entries[name].record for name in comparison.days if name in entries}
    keys = {name: record.current for name, record in records.items() if record and record.current}
    known = [record.input.patient for record in records.values() if record and record.input.has_patient]
    link = patient_link(known[0]) if known else digest_of(sorted(comparison.days))
    names = list(comparison.days)
    for earlier, later, alignment in zip(names, names[1:], comparison.alignments):
        if earlier in keys and later in keys:
            entries[later].case.cache.save_alignment(keys[earlier], keys[later], alignment)
    for name, key in keys.items():
        case = entries[name].case
        if probed := comparison.probes[name]:
            case.cache.add_probes(key, [place for place, _ in probed], [probe for _, probe in probed], None)
        join_patient(case, [link], comparison.days[name])


def adopt_old_tables(root: Path, catalogue: Catalogue) -> None:
    """It may be repeated, so a kill in between is harmless."""
    entries = catalogue.entries()
    for folder in (root, *(entry.case.path for entry in entries.values())):
        for comparison in legacy.old_comparisons(folder):
            _adopt_comparison(comparison, entries)
    for name, attempt in legacy.old_failures(root).items():
        if name not in entries and Path(name).name == name:
            Attempts(root).note(name, attempt)
