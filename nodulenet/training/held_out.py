"""Scoring the test split: once, with the saved model, after every choice has been made."""

from nodulenet.core.config import Config
from nodulenet.core.output_kinds import FROC_PLOT, PREDICTIONS
from nodulenet.core.ranks import Ranks
from nodulenet.core.terminal import say
from nodulenet.evaluation.summary import SEEN_KEY, seen_warnings, summarise
from nodulenet.io.datasets import Dataset
from nodulenet.model.model_file import load_model
from nodulenet.training.cache import TrainingCache
from nodulenet.training.metrics import in_words
from nodulenet.training.run_folder import RunFolder
from nodulenet.training.search import froc_of, predict_cases


def score_test_split(config: Config, dataset: Dataset, folder: RunFolder, ranks: Ranks) -> None:
    """Writes the run's `test/`, unless there is no such split, or it has been scored."""
    records = [record for record in dataset.records if record.split == "test"]
    if not records or ranks.on_first((folder.path / "test" / FROC_PLOT).exists):
        return
    by_id, errors = TrainingCache(config.data.cache, config.model.spacing_mm, config.train.segmenters).cases(
        records, lambda: None
    )
    warnings = [f"{name} is left out of the test: {error}" for name, error in errors.items()]
    model = load_model(folder.model, allow_import=config.model.backbone)
    seen = [name for name, case in by_id.items() if case.reference in model.card.cases_seen]
    cases = [case for name, case in by_id.items() if name not in seen]
    warnings += seen_warnings(seen)
    marks, _, metrics, _ = predict_cases(model, cases, ranks)

    def record() -> None:
        from nodulenet.evaluation.froc_files import write_evaluation

        for warning in warnings:
            say(warning)
        if cases:
            froc = froc_of(cases, marks)
            summary = summarise(froc) | {"warnings": warnings, "metrics": metrics, SEEN_KEY: seen}
            folder.write_marks(f"test/{PREDICTIONS}", {case.id: found for case, found in zip(cases, marks)})
            write_evaluation(folder.manifest, {"": froc}, summary, "test/")
            low, high = summary["cpm_interval"]
            say(f"Test, {len(cases)} cases: CPM {froc.cpm:.3f} ({low:.3f} to {high:.3f}); {in_words(metrics)}")

    ranks.on_first(record)
