"""After any sequence of events, a results folder equals one that is built from its facts alone."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from support.results import decided, items, outputs, rebuilt
from support.scans import write_scan

from nodulenet import Detector, NoduleNetError
from nodulenet.batch import Options, predict_batch
from nodulenet.comparison import compare_batch
from nodulenet.core.scan import Grid, Scan
from nodulenet.reporting.cohort import collect

DATES = {"a": "2023-01-01", "b": "2024-01-01", "c": "2024-07-19"}
SCANS = st.sampled_from(sorted(DATES))
MODELS = st.integers(0, 1)
KILLS = st.none() | st.integers(0, 14)
OPTIONS = Options(guideline="lung-rads", write=("csv", "json", "mask", "text"))


class Killed(BaseException):
    pass


def killed_after(renames, action):
    """Every file appears by a rename, so these are all the moments at which a kill can differ."""
    rename, left = os.replace, iter(range(renames if renames is not None else 10**6))

    def counted(*paths):
        if next(left, None) is None:
            raise Killed
        rename(*paths)

    with mock.patch("os.replace", counted), suppress(Killed):
        action()
        return False
    return True


class Folder(RuleBasedStateMachine):
    def __init__(self, inputs, detectors):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.detectors, self.out, self.is_cut_short = detectors, self.home / "out", False
        self.paths = {name: Path(shutil.copy2(path, self.home)) for name, path in inputs.items()}

    def name_of(self, scan):
        """Its case's name; None if it has no case under the input's present name."""
        name = self.paths[scan].name.removesuffix(".nii")
        return name if (self.out / name / ".nodulenet.json").exists() else None

    @initialize(pair=st.permutations(sorted(DATES)))
    def start(self, pair):
        self.compare(pair[:2], 0, None)

    @rule(scan=SCANS, model=MODELS, kill=KILLS)
    def predict(self, scan, model, kill):
        run = lambda: predict_batch([self.paths[scan]], self.out, self.detectors[model], OPTIONS)  # noqa: E731
        self.is_cut_short = killed_after(kill, run)

    @rule(scans=st.lists(SCANS, min_size=2, unique=True), model=MODELS, kill=KILLS)
    def compare(self, scans, model, kill):
        paths, dates = [self.paths[scan] for scan in scans], [DATES[scan] for scan in scans]
        run = lambda: compare_batch(paths, self.out, self.detectors[model], OPTIONS, dates)  # noqa: E731
        self.is_cut_short = killed_after(kill, run)

    @rule(
        scan=SCANS,
        action=st.sampled_from(["accept", "reject", "reject", "grow", "type", "undo", "redo", "fully read"]),
        number=st.integers(0, 2),
        kill=KILLS,
    )
    def decide(self, scan, action, number, kill):
        if name := self.name_of(scan):
            content = {"id": items(self.out, name)[number].nodule.id, "text": "part-solid" if action == "type" else ""}
            with suppress(NoduleNetError):  # There may be nothing to undo.
                self.is_cut_short = killed_after(kill, lambda: decided(self.out, name, action, **content))

    @rule(scan=SCANS)
    def rename_an_input(self, scan):
        self.paths[scan] = self.paths[scan].rename(self.home / f"x{self.paths[scan].name}")
        self.predict(scan, 0, None)

    @rule()
    def rename_the_folder(self):
        self.out = self.out.rename(self.home / f"{self.out.name}x")

    @precondition(lambda self: not self.is_cut_short)
    @rule(number=st.integers(0, 1000), content=st.sampled_from([None, b"", b"{"]))
    def damage_what_is_derived(self, number, content):
        facts = ("detection-", ".nodulenet.json", "review.json", "lock", ".safetensors")
        paths = sorted(
            path for path in self.out.rglob("*") if path.is_file() and not any(f in path.name for f in facts)
        )
        path = paths[number % len(paths)]
        path.unlink() if content is None else path.write_bytes(content)
        self.is_cut_short = True

    def teardown(self):
        if self.is_cut_short:
            collect(self.out)
        ours = {name: content for name, content in outputs(self.out).items() if ".kept" not in name}
        theirs = outputs(rebuilt(self.out, self.home / "scratch"))
        assert sorted(ours) == sorted(theirs) and [name for name in ours if ours[name] != theirs[name]] == []
        assert len(list(self.out.glob("*/nodules.json"))) <= len(DATES)
        shutil.rmtree(self.home)


def coarse(scan):
    return Scan(
        scan.hu[:, ::2, ::2], Grid(scan.hu[:, ::2, ::2].shape, scan.grid.origin, scan.grid.steps * [[1], [2], [2]])
    )


@pytest.mark.slow
def test_the_order_of_events_does_not_matter(tmp_path, pair, detector, other_model):
    earlier, later = map(coarse, pair[:2])
    scans = {"a": replace(earlier, hu=earlier.hu + 3), "b": earlier, "c": later}
    inputs = {name: write_scan(tmp_path / f"{name}.nii", scan) for name, scan in scans.items()}
    detectors = [detector, Detector.load(other_model, "cpu")]
    chosen = settings(max_examples=int(os.environ.get("NODULENET_EXAMPLES", 10)), stateful_step_count=10)
    run_state_machine_as_test(lambda: Folder(inputs, detectors), settings=chosen)
