"""An evaluation's files: its figures as JSON, and the curve as a picture."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nodulenet.base.files import replacing, write_json
from nodulenet.evaluation.froc import RATES, Froc


def write_evaluation(folder: Path, froc: Froc, summary: dict[str, Any]) -> None:
    write_json(folder / "evaluation.json", summary)
    rates = np.geomspace(RATES[0], RATES[-1], 121)
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    low, high = np.percentile(froc.bootstrap(rates), [2.5, 97.5], axis=0)
    axes.plot(rates, froc.sensitivities(rates), "o-", markevery=20, clip_on=False, label=f"CPM {froc.cpm:.3f}")
    axes.fill_between(rates, low, high, alpha=0.2, label="95% bootstrap interval")
    axes.set(
        xscale="log", xlim=(RATES[0], RATES[-1]), ylim=(0, 1), xlabel="False positives a scan", ylabel="Sensitivity"
    )
    axes.set_title(f"FROC: {froc.true_positives + froc.false_negatives} nodules in {len(froc.outcomes)} scans")
    axes.set_xticks(RATES, [f"{rate:g}" for rate in RATES])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with replacing(folder / "froc.png") as partial:
        figure.savefig(partial, dpi=150)
