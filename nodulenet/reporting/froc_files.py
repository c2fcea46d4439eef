"""An evaluation's files: its figures as JSON, and the curve as a picture."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nodulenet.base.files import json_text
from nodulenet.base.manifest import Manifest
from nodulenet.core.output_kinds import EVALUATION_JSON, FROC_PLOT
from nodulenet.evaluation.froc import RATES, Froc
from nodulenet.evaluation.intervals import of_sensitivity

_POINTS_BETWEEN_RATES = 20  # so that every twentieth point is one of `RATES`, and has a marker
_FIGURE_INCHES = (6.4, 4.4)
_DOTS_AN_INCH = 150
_INTERVAL_OPACITY = 0.2
_GRID_OPACITY = 0.3


def _curve(froc: Froc) -> Figure:
    rates = np.geomspace(RATES[0], RATES[-1], (len(RATES) - 1) * _POINTS_BETWEEN_RATES + 1)
    sensitivities = froc.sensitivities(rates)
    low, high = of_sensitivity(froc.bootstrap(rates), sensitivities, froc.nodules).T
    figure = Figure(figsize=_FIGURE_INCHES, layout="constrained")
    axes = figure.subplots()
    axes.plot(rates, sensitivities, "o-", markevery=_POINTS_BETWEEN_RATES, clip_on=False, label=f"CPM {froc.cpm:.3f}")
    axes.fill_between(rates, low, high, alpha=_INTERVAL_OPACITY, label="95% interval")
    axes.set(
        xscale="log", xlim=(RATES[0], RATES[-1]), ylim=(0, 1), xlabel="False positives a scan", ylabel="Sensitivity"
    )
    axes.set_title(f"FROC: {froc.nodules} nodules in {len(froc.outcomes)} scans")
    axes.set_xticks(RATES, [f"{rate:g}" for rate in RATES])
    axes.minorticks_off()
    axes.grid(alpha=_GRID_OPACITY)
    axes.legend(loc="lower right")
    return figure


def write_evaluation(manifest: Manifest, froc: Froc, summary: dict[str, Any], prefix: str = "") -> None:
    """Writes `summary` as `evaluation.json`, and the curve with its interval as `froc.png`, behind `prefix`."""
    manifest.write_text(prefix + EVALUATION_JSON, json_text(summary))
    with manifest.writing(prefix + FROC_PLOT) as partial:
        _curve(froc).savefig(partial, dpi=_DOTS_AN_INCH)
