"""Starting and resuming runs: one, or one for each fold."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nodulenet.core.config import Config
from nodulenet.core.errors import DataError, NoduleNetError, UsageError
from nodulenet.core.files import StrPath, locked
from nodulenet.core.manifest import check_not_inputs
from nodulenet.core.ranks import Ranks, joined
from nodulenet.core.terminal import progress_bar, say
from nodulenet.evaluation.froc import Froc
from nodulenet.evaluation.summary import SEEN_KEY, seen_warnings, summarise
from nodulenet.io.datasets import Dataset, read_dataset
from nodulenet.io.graph_file import with_graph_inlined
from nodulenet.io.marks import Prediction, read_predictions
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.model.pipeline.devices import choose_device
from nodulenet.training.data import TrainingData, folds_of, prepare_data, validation_folds
from nodulenet.training.held_out import score_test_split
from nodulenet.training.loop import Trainer
from nodulenet.training.run_folder import POOLED_FILES, RunFolder
from nodulenet.training.search import outcome_of
from nodulenet.training.starting_point import starting_model

_FEWEST_FOLDS = 2


class _FoldRun(NamedTuple):
    config: Config
    folder: RunFolder


def _references_seen(config: Config, checkpoint: dict[str, Any] | None) -> Sequence[str]:
    if checkpoint:  # The starting model's file may be gone by now.
        return checkpoint.get("cases_seen", ())
    start = starting_model(config)
    return start.card.cases_seen if start else ()


def checked_data(
    config: Config, dataset: Dataset, checkpoint: dict[str, Any] | None = None, shown: bool = True
) -> TrainingData:
    """Prepares the data of a new run, or of one with a `checkpoint`; if `shown`, with a progress bar and a report."""
    seen = _references_seen(config, checkpoint)
    with progress_bar(shown) as bar:
        task = bar.add_task("Preparing scans", total=len(dataset.records))
        data = prepare_data(config, dataset, lambda: bar.advance(task), seen)
    if shown:
        for line in data.report():
            say(line)
    return data


def check_network(config: Config) -> None:
    """Raises `UsageError` if the config's network cannot be built, or not trained as it says."""
    network = NoduleNet(config.model, loss=config.loss)
    if config.train.patch_size % network.backbone.alignment:
        raise UsageError(f"train.patch_size must be a multiple of {network.backbone.alignment} for this backbone.")
    if set(config.train.freeze) == {name for name, _ in network.named_children()}:
        raise UsageError("train.freeze names every part, so nothing would be learnt.")


def _run(config: Config, dataset: Dataset, folder: RunFolder, resume: bool, ranks: Ranks) -> TrainingData:
    check_network(config)
    checkpoint = ranks.on_first(lambda: folder.load_checkpoint("last") if resume else None)
    data = ranks.on_first(lambda: checked_data(config, dataset, checkpoint))
    data.check_can_validate()
    if not ranks.is_first:  # Instant with a shared cache; on another machine, this fills its own.
        data = checked_data(config, dataset, checkpoint, shown=False)
    trainer = Trainer(config, data, checkpoint, folder, ranks)
    if resume and ranks.is_first:
        step = trainer.state.step
        say(
            f"Resuming after step {step}."
            if step
            else f"{folder.path} holds no step to resume from; starting from the beginning."
        )
    try:
        ranks.on_first(lambda: folder.begin(config, trainer.state.step))
        try:
            trainer.run()
        finally:
            folder.close()
    except OSError as error:
        raise NoduleNetError(
            f"{folder.path}: the run cannot write ({error}). Free some space, then resume.", "--resume"
        ) from error
    return data


@contextmanager
def _ranks_holding(output: Path, config: Config) -> Iterator[Ranks]:
    with joined(choose_device(config.device)) as ranks, ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(locked(output)))
        yield ranks


def _clear_folds(output: Path) -> None:
    """All at once: were each cleared in its turn, a run that is killed and resumed would pool old folds with new."""
    manifest = RunFolder(output).manifest
    for name in POOLED_FILES:
        manifest.remove(name)
    for path in sorted(output.glob("fold-*"), reverse=True):
        RunFolder(path).clear()


def _fold_run(config: Config, fold: int, output: StrPath) -> _FoldRun:
    # Choosing the best checkpoint by the held-out fold would flatter the pooled curve.
    changes = {
        "data": config.data.model_copy(update={"fold": fold}),
        "train": config.train.model_copy(update={"keep": "last"}),
    }
    return _FoldRun(config.model_copy(update=changes), RunFolder(Path(output, f"fold-{fold}")))


def _checked(run: _FoldRun, resume: bool, overwrite: bool, ranks: Ranks) -> _FoldRun:
    config = ranks.on_first(partial(run.folder.checked, run.config, resume, overwrite))
    return _FoldRun(config, run.folder)


def _check_pooled_files(config: Config, output: Path, overwrite: bool) -> None:
    RunFolder(output).manifest.check_free(POOLED_FILES)
    if overwrite and isinstance(config.train.init_from, Path):  # Folds beyond this run's are cleared too.
        check_not_inputs([RunFolder(path).model for path in output.glob("fold-*")], [config.train.init_from])


def _check_folds(runs: Sequence[_FoldRun], dataset: Dataset, resume: bool) -> None:
    for run in runs:
        checkpoint = run.folder.load_checkpoint("last") if resume else None
        checked_data(run.config, dataset, checkpoint, shown=False).check_can_validate()


def train(config: Config, output: StrPath, resume: bool = False, overwrite: bool = False) -> Path:
    """Trains one model. Under torchrun, every rank calls this.

    Args:
        config: As from `load_config`.
        output: The run's folder.
        resume: Go on from the last checkpoint, if there is one.
        overwrite: Replace the run in that folder.

    Returns:
        The path of the calibrated model file.
    """
    config = with_graph_inlined(config)
    folder = RunFolder(Path(output))
    with _ranks_holding(Path(output), config) as ranks:
        config = ranks.on_first(partial(folder.checked, config, resume, overwrite))
        dataset = read_dataset(config.data)
        _run(config, dataset, folder, resume, ranks)
        score_test_split(config, dataset, folder, ranks)
    return folder.model


def cross_validate(config: Config, output: StrPath, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """Trains a model in `output/fold-N` for every fold, and pools their held-out marks into one FROC curve.

    Args:
        config: As from `load_config`.
        output: The run's folder.
        resume: Go on from the last checkpoint, if there is one.
        overwrite: Replace the run in that folder.

    Returns:
        The figures of the pooled curve, with the keys of `evaluation.json`.
    """
    config = with_graph_inlined(config)
    dataset = read_dataset(config.data)
    folds = validation_folds(folds_of(dataset.records, config.data))
    runs = [_fold_run(config, fold, output) for fold in folds]
    if len(runs) < _FEWEST_FOLDS:
        raise DataError(f"{config.data.root}: cross-validation needs two folds or more, and the data has {len(runs)}.")
    outcomes = []
    seen: list[str] = []
    pooled: dict[str, list[Prediction]] = {}
    with _ranks_holding(Path(output), config) as ranks:
        ranks.on_first(lambda: _check_pooled_files(config, Path(output), overwrite))
        runs = [_checked(run, resume, overwrite, ranks) for run in runs]
        # A slip in any fold's data must cost neither the old run nor the other folds' time.
        ranks.on_first(lambda: _check_folds(runs, dataset, resume))
        if overwrite:
            ranks.on_first(lambda: _clear_folds(Path(output)))
        for settings, folder in runs:
            data = _run(settings, dataset, folder, resume, ranks)
            cases = data.validation
            seen += data.seen_ids
            pooled |= ranks.on_first(partial(read_predictions, folder.validation, known=[case.id for case in cases]))
            outcomes += [outcome_of(case, pooled.get(case.id, [])) for case in cases]
        froc = Froc(outcomes)
        summary = summarise(froc) | {"warnings": seen_warnings(seen), SEEN_KEY: seen}
        pooled_folder = RunFolder(Path(output))
        ranks.on_first(lambda: pooled_folder.write_marks(pooled_folder.validation.name, pooled))
        from nodulenet.evaluation.froc_files import write_evaluation

        ranks.on_first(lambda: write_evaluation(pooled_folder.manifest, {"": froc}, summary))
    return summary
