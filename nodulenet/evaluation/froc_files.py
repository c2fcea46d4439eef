"""An evaluation's files: its figures as JSON, and the curve as a picture."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nodulenet.core.files import json_text
from nodulenet.core.manifest import Manifest
from nodulenet.core.output_kinds import EVALUATION_JSON, FROC_PLOT
from nodulenet.evaluation.froc import RATES, Froc
from nodulenet.evaluation.intervals import of_sensitivity

_POINTS_BETWEEN_RATES = 20  # so that every twentieth point is one of `RATES`, and has a marker
_MARKERS = "osD^vP*X"
_FIGURE_INCHES = (6.4, 4.4)
_DOTS_AN_INCH = 150
_INTERVAL_OPACITY = 0.2
_GRID_OPACITY = 0.3


def _curves(curves: Mapping[str, Froc]) -> Figure:
    rates = np.geomspace(RATES[0], RATES[-1], (len(RATES) - 1) * _POINTS_BETWEEN_RATES + 1)
    figure = Figure(figsize=_FIGURE_INCHES, layout="constrained")
    axes = figure.subplots()
    lines = []
    for froc, marker in zip(curves.values(), cycle(_MARKERS)):
        sensitivities = froc.sensitivities(rates)
        low, high = of_sensitivity(froc.bootstrap(rates), sensitivities, froc.nodules).T
        lines += axes.plot(rates, sensitivities, marker=marker, markevery=_POINTS_BETWEEN_RATES, clip_on=False)
        opacity = _INTERVAL_OPACITY / len(curves) ** 0.5
        axes.fill_between(rates, low, high, color=lines[-1].get_color(), alpha=opacity, linewidth=0)
    axes.set(
        xscale="log",
        xlim=(RATES[0], RATES[-1]),
        ylim=(0, 1.02),
        xlabel="False positives per scan",
        ylabel="Sensitivity",
    )
    axes.set_title(f"FROC: {froc.nodules} nodules in {len(froc.outcomes)} scans, with 95% intervals")
    axes.set_xticks(RATES, [f"{rate:g}" for rate in RATES])
    axes.minorticks_off()
    axes.grid(alpha=_GRID_OPACITY)
    labels = [f"{name}{': ' * bool(name)}CPM {froc.cpm:.3f}" for name, froc in curves.items()]
    for text in axes.legend(lines, labels, loc="lower right").get_texts():
        text.set_parse_math(False)  # A name may hold dollar signs.
    return figure


def write_evaluation(manifest: Manifest, curves: Mapping[str, Froc], summary: dict[str, Any], prefix: str = "") -> None:
    """Writes `summary` as `evaluation.json`, and the named curves as `froc.png`, behind `prefix`."""
    manifest.write_text(prefix + EVALUATION_JSON, json_text(summary))
    with manifest.writing(prefix + FROC_PLOT) as partial:
        _curves(curves).savefig(partial, dpi=_DOTS_AN_INCH)
