"""The training loop. All its state is in the checkpoint, so a resumed run is the unbroken one."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nodulenet.core.config import Calibration, Config, TrainConfig
from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.core.nodule_outputs import Output
from nodulenet.core.ranks import Ranks
from nodulenet.core.terminal import progress_bar, say
from nodulenet.evaluation.froc import RATES, Froc
from nodulenet.io.marks import read_predictions
from nodulenet.model.model_file import ModelCard, StoredModel, load_model, save_model
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.model.roi_sampling import RoISampler
from nodulenet.training.calibration import Validated, caveats, validated, with_useful_merging, with_window
from nodulenet.training.data import TrainingData
from nodulenet.training.dataset import ScheduledPatches, collate
from nodulenet.training.faults import first_fault, tap_modules
from nodulenet.training.hard_negatives import EMPTY_POOL, NO_MISSES
from nodulenet.training.metrics import in_words
from nodulenet.training.mining import Mined, mine
from nodulenet.training.optimisation import Batch, Optimisation
from nodulenet.training.run_folder import RunFolder
from nodulenet.training.sampling import PatchSampler
from nodulenet.training.search import froc_of, predict_cases
from nodulenet.training.starting_point import new_network, starting_model
from nodulenet.training.validation import old_against_new

# Mining searches more widely than prediction does.
_MINING_FLOOR_FACTOR = 0.8
_MINING_CANDIDATES = 400
# A model file is passed on, and paths may name people or machines. The others may change when a run is resumed.
_NOT_RECORDED: Any = {
    "data": {"root", "annotations", "excluded", "rejected", "cases", "datalist", "cache"},
    "device": True,
    "model": {"recompute_segment", "layer_norm"},
    "train": {"init_from", "segmenters", "workers", "tap", "log_every", "checkpoint_every", "max_bad_steps"},
}


@dataclass
class TrainingState:
    """How far a run has come. A checkpoint stores these fields by name."""

    data_digest: str
    step: int = 0
    best_cpm: float = -1.0
    skipped: int = 0
    skipped_in_a_row: int = 0
    pool: Tensor = field(default_factory=EMPTY_POOL.clone)
    misses: Tensor = field(default_factory=NO_MISSES.clone)


class _Origin(NamedTuple):
    """What a run settles when it begins, and keeps when it is resumed."""

    outputs: tuple[Output, ...]
    start_calibration: Calibration | None
    credit: str  # the starting model's
    cases_seen: tuple[str, ...]


def _stored_origin(checkpoint: dict[str, Any]) -> _Origin:
    calibration = checkpoint.get("start_calibration")
    return _Origin(
        outputs=tuple(Output(**output) for output in checkpoint["outputs"]),
        start_calibration=Calibration(**calibration) if calibration else None,
        credit=checkpoint.get("credit", ""),
        cases_seen=tuple(checkpoint.get("cases_seen", ())),
    )


def _new_origin(outputs: tuple[Output, ...], start: StoredModel | None) -> _Origin:
    if start is None:
        return _Origin(outputs, start_calibration=None, credit="", cases_seen=())
    return _Origin(outputs, start.card.calibration, start.card.credit, start.card.cases_seen)


def _freeze(network: NoduleNet, parts: Sequence[str]) -> None:
    for name in parts:
        network.get_submodule(name).eval().requires_grad_(False)


def _balancing(shares: list[float]) -> list[float]:
    """Weights under which every class that is shown counts alike."""
    return [sum(shares) / (len(shares) * share) if share else 1.0 for share in shares]


def _total_steps(train: TrainConfig, nodules: int, ranks: Ranks) -> int:
    if not train.epochs:
        return train.steps
    nodules_a_step = max(train.nodule_share * train.batch_size * train.accumulate * ranks.count, 1)
    return math.ceil(train.epochs * nodules / nodules_a_step)


class Trainer:
    """One run on one rank, from its start or from a checkpoint."""

    def __init__(
        self, config: Config, data: TrainingData, checkpoint: dict[str, Any] | None, folder: RunFolder, ranks: Ranks
    ) -> None:
        self.config = config
        self.data = data
        self.folder = folder
        self.ranks = ranks
        if checkpoint:
            origin = _stored_origin(checkpoint)
            network = NoduleNet(config.model, origin.outputs, config.inference, config.loss)
        else:
            network, outputs, start = new_network(config, data)
            origin = _new_origin(outputs, start)
        _freeze(network, config.train.freeze)
        self.outputs = origin.outputs
        self.start_calibration = origin.start_calibration
        self.credit = origin.credit
        self.cases_seen = sorted({*origin.cases_seen, *(case.reference for case in data.train)})
        train = config.train
        sampler = PatchSampler(data.train, config)
        self.total_steps = _total_steps(train, len(sampler.nodules), ranks)
        network.card = self._card(network)
        network.use_segmenters(train.segmenters)
        network.roi_sampler = RoISampler(
            config.model, negative_rois=train.negative_rois, mask_rois=train.mask_rois, shift=config.augment.shift
        )
        network.criterion.class_weights = {
            output.name: _balancing(sampler.class_shares(output)) for output in self.outputs if output.classes
        }
        self.optimisation = Optimisation(network.to(ranks.device), train, self.total_steps, ranks)
        tap_modules(network, train.tap, train.tap_rank)
        self.state = TrainingState(data.digest(self.outputs))
        self._since_log: list[dict[str, float]] = []
        if checkpoint:
            self._restore(checkpoint)

    def _card(self, network: NoduleNet) -> ModelCard:
        """The card of the run's models, before they are calibrated."""
        own = self.config.credit
        start = self.start_calibration or network.card.calibration
        nodules = [nodule for case in self.data.train for nodule in case.nodules]
        taught = {
            "has_masks": start.has_masks or any(nodule.label is not None for nodule in nodules),
            "has_types": start.has_types or len({nodule.type for nodule in nodules} - {None}) > 1,
        }
        return ModelCard(
            credit=own if self.credit in own else f"{own} {self.credit}".strip(),
            model=self.config.model,
            inference=with_window(network, self.config.train.patch_size),
            calibration=start.model_copy(update=taught),
            outputs=self.outputs,
            training=self.config.model_dump(mode="json", exclude=_NOT_RECORDED),
            cases_seen=tuple(self.cases_seen),
        )

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        digest = self.state.data_digest
        if checkpoint["state"]["data_digest"] not in (digest, self.data.format_1_digest):
            raise UsageError(
                f"{self.folder.path}: the data or its split has changed since this run began. Start a new one."
            )
        self.state = TrainingState(**checkpoint["state"] | {"data_digest": digest})
        for name, part in self.optimisation.parts().items():
            part.load_state_dict(checkpoint[name])

    def run(self) -> None:
        """Trains to the last step, and logs, mines, validates and checkpoints on the way."""
        train = self.config.train
        state = self.state
        if state.step == 0:  # From here on there is always a checkpoint, so a missing one is never a fresh start.
            self._checkpoint("last")
            if train.init_from:
                self._score_starting_model()
            if train.init_from and train.mine_every:  # A trained model has false marks to learn from at once.
                self._mine()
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
                        self._mine()
                    if is_last or state.step % train.validate_every == 0:
                        self._validate()
                    if is_last or state.step % train.checkpoint_every == 0:
                        self._checkpoint("last")
        self.ranks.on_first(self._print_summary)

    def _score_starting_model(self) -> None:
        start = starting_model(self.config)
        cases = self.data.validation
        assert start is not None
        marks, _, metrics, _ = predict_cases(start, cases, self.ranks)

        def record() -> None:
            say(f"The starting model: validation CPM {froc_of(cases, marks).cpm:.3f}; {in_words(metrics)}")
            self.folder.write_metrics("starting", metrics, self.data.seen_ids)
            self.folder.write_marks(
                self.folder.starting_marks.name, {case.id: found for case, found in zip(cases, marks)}
            )

        self.ranks.on_first(record)

    def _print_summary(self) -> None:
        def scored(path: Path) -> Froc:
            marks = read_predictions(path, known=[case.id for case in self.data.validation])
            return froc_of(self.data.validation, [marks.get(case.id, []) for case in self.data.validation])

        calibration = load_model(self.folder.model, allow_import=self.config.model.backbone).card.calibration
        lines = []
        if self.start_calibration and self.folder.starting_marks.exists():
            old = scored(self.folder.starting_marks)
            new = scored(self.folder.validation)
            lines = old_against_new(old, self.start_calibration, new, calibration)
        if lines and (metrics := self.folder.metrics("validation")):
            lines.append(
                f"For the nodules that are detected at any score: {in_words(metrics, self.folder.metrics('starting'))}."
            )
        for line in lines + caveats(self.data.validation, calibration):
            say(line)

    def _batches_until_mining(self) -> Iterator[tuple[list[Batch], float]]:
        """Each step's batches, with the seconds waited for them. Workers start anew with each new pool."""
        train = self.config.train
        first = self.state.step
        span = train.mine_every or self.total_steps
        last = min(self.total_steps, (first // span + 1) * span)
        per_step = train.accumulate * train.batch_size
        patches = ScheduledPatches(
            self.config, self.data, last * per_step, self.outputs, self.ranks.rank, self.state.pool, self.state.misses
        )
        loader = iter(
            DataLoader(
                patches,
                train.batch_size,
                sampler=range(first * per_step, last * per_step),
                num_workers=train.workers,
                collate_fn=collate,
                pin_memory=self.ranks.device.type == "cuda",
            )
        )
        for _ in range(first, last):
            started = time.perf_counter()
            batches = [next(loader) for _ in range(train.accumulate)]
            yield batches, time.perf_counter() - started

    def _seed_step(self) -> None:
        sequence = np.random.SeedSequence([self.config.seed, self.state.step, self.ranks.rank])
        (seed,) = sequence.generate_state(1)
        torch.manual_seed(int(seed))

    def _step(self, batches: list[Batch], waited: float) -> None:
        state = self.state
        started = time.perf_counter()
        self._seed_step()
        values = self.optimisation.step(batches, state.step)
        if values is None:
            state.skipped += 1
            state.skipped_in_a_row += 1
        else:
            state.skipped_in_a_row = 0
        if state.skipped_in_a_row >= self.config.train.max_bad_steps:
            self._stop_at_fault(batches)
        seconds = time.perf_counter() - started + waited
        self._since_log.append({**(values or {}), "seconds/step": seconds, "seconds/waiting_for_data": waited})
        state.step += 1

    def _stop_at_fault(self, batches: list[Batch]) -> None:
        def loss() -> Tensor:
            losses = [self.optimisation.losses(batch, self.state.step, self.optimisation.network) for batch in batches]
            total = torch.stack([part for parts in losses for part in parts.values()]).sum()
            return self.optimisation.scaler.scale(total)

        self._seed_step()
        self.optimisation.network.zero_grad()
        faults = [fault for fault in self.ranks.gather(first_fault(self.optimisation.network, loss)) if fault]
        raise NoduleNetError(
            f"{self.folder.path}: {self.state.skipped_in_a_row} steps in a row were not finite, first in "
            f"{faults[0] if faults else 'the gradient norm'}. Lower train.learning_rate, or set train.amp=off."
        )

    def _log(self) -> None:
        records = self._since_log
        self._since_log = []
        names = dict.fromkeys(name for record in records for name in record)
        values = {name: float(np.mean([record[name] for record in records if name in record])) for name in names}
        values["learning_rate"] = self.optimisation.learning_rate(self.state.step - 1)
        values["skipped"] = self.state.skipped
        values["mined"] = len(self.state.pool)
        self.ranks.on_first(lambda: self.folder.log(self.state.step, values))

    def _synchronised_ema(self) -> NoduleNet:
        """Rank 0's EMA weights: each rank's BatchNorm statistics are its own."""
        ema = self.optimisation.ema
        if self.ranks.count > 1:
            for buffer in ema.buffers():
                torch.distributed.broadcast(buffer, src=0)
        return ema

    def _mine(self) -> None:
        config = self.config
        state = self.state
        floor = config.inference.proposal_threshold * _MINING_FLOOR_FACTOR
        wide = self._synchronised_ema().pipeline(False, proposal_threshold=floor, max_candidates=_MINING_CANDIDATES)
        old = Mined(state.pool, state.misses)
        state.pool, state.misses = mine(wide, self.data.train, old, config, state.step, self.ranks)

    def _validate(self) -> None:
        config = self.config
        state = self.state
        cases = self.data.validation
        rate = config.train.false_positives
        result = validated(self._synchronised_ema().stored(), cases, self.data.train, rate, self.ranks)
        if config.train.keep == "last" or froc_of(cases, result.predicted.marks).cpm >= state.best_cpm:
            result = with_useful_merging(result, cases, self.data.train, rate, self.ranks)
        marks, _, metrics, _ = result.predicted
        froc = froc_of(cases, marks)
        is_best = froc.cpm >= state.best_cpm
        state.best_cpm = max(state.best_cpm, froc.cpm)

        def record() -> None:
            described = in_words(metrics, self.folder.metrics("starting"))
            say(f"Step {state.step} of {self.total_steps}: validation CPM {froc.cpm:.3f}; {described}")
            curve = {
                f"validation/sensitivity_at_{rate:g}": value
                for rate, value in zip(RATES, froc.sensitivities().tolist())
            }
            others = {f"validation/{name}": value for name, value in metrics.items()}
            self.folder.log(state.step, {"validation/cpm": froc.cpm, **curve, **others})
            if is_best or config.train.keep == "last":
                self.folder.write_metrics("validation", metrics, self.data.seen_ids)
                self._save_model(result)

        self.ranks.on_first(record)
        if is_best:
            self._checkpoint("best")

    def _save_model(self, result: Validated) -> None:
        """Writes the calibrated model, and its marks on the validation cases."""
        model = result.model
        with self.folder.manifest.writing(self.folder.model.name, durable=True) as file:
            save_model(file, model.network, model.lungs, model.card, model.lobes)
        by_case = {case.id: marks for case, marks in zip(self.data.validation, result.predicted.marks)}
        self.folder.write_marks(self.folder.validation.name, by_case)

    def _checkpoint(self, name: str) -> None:
        content = {
            "state": asdict(self.state),
            "outputs": [output.model_dump() for output in self.outputs],
            **{key: part.state_dict() for key, part in self.optimisation.parts().items()},
            "start_calibration": self.start_calibration.model_dump() if self.start_calibration else None,
            "credit": self.credit,
            "cases_seen": self.cases_seen,
        }
        self.ranks.on_first(lambda: self.folder.save_checkpoint(name, content))
