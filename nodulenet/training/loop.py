"""The training loop. All its state is in the checkpoint, so a resumed run is the unbroken one."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nodulenet.config import Config
from nodulenet.errors import NoduleNetError, UsageError, listing
from nodulenet.evaluation.froc import RATES, Froc, match_scan
from nodulenet.io.model_file import ModelCard, load_model, save_model
from nodulenet.model.network import NoduleNet
from nodulenet.ranks import Ranks
from nodulenet.reporting.csv_table import write_marks
from nodulenet.terminal import progress_bar, say
from nodulenet.training.calibration import calibrate, calibrated
from nodulenet.training.data import TrainingData
from nodulenet.training.faults import first_fault, tap_modules
from nodulenet.training.objective import Objective
from nodulenet.training.optimisation import Optimisation
from nodulenet.training.run_folder import RunFolder
from nodulenet.training.sampling import EMPTY_POOL, Batch, PatchSampler
from nodulenet.training.search import mine, predict_cases


@dataclass
class State:
    data_digest: str
    step: int = 0
    best_cpm: float = -1.0
    skipped: int = 0
    skipped_in_a_row: int = 0
    pool: Tensor = field(default_factory=EMPTY_POOL.clone)


def _first_weights(network: NoduleNet, config: Config) -> None:
    source = config.train.init_from
    stored = load_model(None if source == "bundled" else source)
    try:
        network.load_state_dict(stored.network.state_dict())
    except RuntimeError as error:
        theirs = [
            f"model.{key}={json.dumps(value)}"
            for key, value in stored.card.model
            if value != getattr(config.model, key)
        ]
        raise UsageError(f"train.init_from={source} has another architecture: {listing(theirs)}. Use that.") from error


class Trainer:
    def __init__(self, config: Config, network: NoduleNet, data: TrainingData, folder: RunFolder, ranks: Ranks) -> None:
        self.config, self.data, self.folder, self.ranks = config, data, folder, ranks
        train = config.train
        sampler = PatchSampler(data.train, config)
        nodules_a_step = max(train.nodule_share * train.batch_size * train.accumulate * ranks.count, 1)
        self.total_steps = (
            math.ceil(train.epochs * len(sampler.nodules) / nodules_a_step) if train.epochs else train.steps
        )
        self.objective = Objective(network, config, torch.from_numpy(sampler.type_shares)).to(ranks.device)
        self.optimisation = Optimisation(self.objective, train, self.total_steps, ranks)
        tap_modules(network, train.tap, train.tap_rank)
        self.state = State(data.digest())
        self._since_log: list[dict[str, float]] = []

    def restore(self, checkpoint: dict[str, Any] | None) -> None:
        if checkpoint is None:
            if self.config.train.init_from:
                _first_weights(self.optimisation.network, self.config)
                self.optimisation.average.load_state_dict(self.optimisation.network.state_dict())
            return
        if checkpoint["state"]["data_digest"] != self.state.data_digest:
            raise UsageError(
                f"{self.folder.path}: the data or its split has changed since this run began. Start a new one."
            )
        self.state = State(**checkpoint["state"])
        for name, part in self.optimisation.parts().items():
            part.load_state_dict(checkpoint[name])

    def run(self) -> None:
        train, state = self.config.train, self.state
        if state.step == 0:  # From here on there is always a checkpoint, so a missing one is never a fresh start.
            self._checkpoint("last")
        with progress_bar(self.ranks.is_first) as bar:
            task = bar.add_task("Training", total=self.total_steps, completed=state.step)
            while state.step < self.total_steps:
                for batches, waited in self._batches_until_mining():
                    self._step(batches, waited)
                    bar.advance(task)
                    is_last = state.step == self.total_steps
                    if is_last or state.step % train.log_every == 0:
                        self._log()
                    if not is_last and train.mine_every and state.step % train.mine_every == 0:
                        average = self._shared_average()
                        state.pool = mine(average, self.data.train, state.pool, self.config, state.step, self.ranks)
                    if is_last or state.step % train.validate_every == 0:
                        self._validate()
                    if is_last or state.step % train.checkpoint_every == 0:
                        self._checkpoint("last")

    def _batches_until_mining(self) -> Iterator[tuple[list[Batch], float]]:
        """Each step's batches, with the seconds waited for them. Workers start anew with each new pool."""
        train, first = self.config.train, self.state.step
        span = train.mine_every or self.total_steps
        last = min(self.total_steps, (first // span + 1) * span)
        sampler = PatchSampler(self.data.train, self.config, self.ranks.rank, self.state.pool)
        passes = range(first * train.accumulate, last * train.accumulate)
        loader = iter(DataLoader(sampler, batch_size=None, sampler=passes, num_workers=train.workers))
        for _ in range(first, last):
            started = time.perf_counter()
            batches = [next(loader) for _ in range(train.accumulate)]
            yield batches, time.perf_counter() - started

    def _seed_step(self) -> None:
        torch.manual_seed(
            int(np.random.SeedSequence([self.config.seed, self.state.step, self.ranks.rank]).generate_state(1)[0])
        )

    def _step(self, batches: list[Batch], waited: float) -> None:
        state, started = self.state, time.perf_counter()
        self._seed_step()
        values = self.optimisation.step(batches, state.step)
        state.skipped += values is None
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if values is None else 0
        if state.skipped_in_a_row >= self.config.train.max_bad_steps:
            self._stop_at_fault(batches)
        seconds = time.perf_counter() - started + waited
        self._since_log.append({**(values or {}), "seconds/step": seconds, "seconds/waiting_for_data": waited})
        state.step += 1

    def _stop_at_fault(self, batches: list[Batch]) -> None:
        def loss() -> Tensor:
            losses = [self.optimisation.losses(batch, self.state.step, self.objective) for batch in batches]
            return self.optimisation.scaler.scale(
                torch.stack([part for parts in losses for part in parts.values()]).sum()
            )

        self._seed_step()
        self.objective.zero_grad()
        faults = [fault for fault in self.ranks.gather(first_fault(self.optimisation.network, loss)) if fault]
        raise NoduleNetError(
            f"{self.folder.path}: {self.state.skipped_in_a_row} steps in a row were not finite, first in "
            f"{faults[0] if faults else 'the gradient norm'}. Lower train.learning_rate, or set train.amp=off."
        )

    def _log(self) -> None:
        records, self._since_log = self._since_log, []
        names = dict.fromkeys(name for record in records for name in record)
        values = {name: float(np.mean([record[name] for record in records if name in record])) for name in names}
        values |= {"learning_rate": self.optimisation.learning_rate(self.state.step - 1), "skipped": self.state.skipped}
        self.ranks.on_first(lambda: self.folder.log(self.state.step, values | {"mined": len(self.state.pool)}))

    def _shared_average(self) -> NoduleNet:
        """Rank 0's weight average: each rank's BatchNorm statistics are its own."""
        average = self.optimisation.average
        for buffer in average.buffers() if self.ranks.count > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        return average

    def _validate(self) -> None:
        config, state, cases, average = self.config, self.state, self.data.validation, self._shared_average()
        marks = predict_cases(average, cases, config, self.ranks)
        froc = Froc(
            [match_scan(found, case.nodules, case.ignored, case.has_lungs) for case, found in zip(cases, marks)]
        )
        is_best = froc.cpm >= state.best_cpm
        state.best_cpm = max(state.best_cpm, froc.cpm)

        def record() -> None:
            say(f"Step {state.step} of {self.total_steps}: validation CPM {froc.cpm:.3f}")
            curve = {
                f"validation/sensitivity_at_{rate:g}": value
                for rate, value in zip(RATES, froc.sensitivities().tolist())
            }
            self.folder.log(state.step, {"validation/cpm": froc.cpm, **curve})
            if is_best or config.train.keep == "last":
                fitted = calibrate(froc, self.data.train)
                card = ModelCard(
                    credit=config.credit, model=config.model, inference=config.inference, calibration=fitted
                )
                save_model(self.folder.model, average, card)
                write_marks(
                    self.folder.validation, {case.id: calibrated(found, fitted) for case, found in zip(cases, marks)}
                )

        self.ranks.on_first(record)
        if is_best:
            self._checkpoint("best")

    def _checkpoint(self, name: str) -> None:
        parts = {key: part.state_dict() for key, part in self.optimisation.parts().items()}
        self.ranks.on_first(lambda: self.folder.save_checkpoint(name, {"state": asdict(self.state), **parts}))
