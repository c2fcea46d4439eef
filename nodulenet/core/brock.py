"""The Brock (PanCan) probability that a nodule is cancer: the full model of McWilliams et al., NEJM 2013."""

import math
from collections.abc import Collection
from dataclasses import replace

from nodulenet.core.findings import Findings
from nodulenet.core.grading import grading_threshold_of, is_gradable
from nodulenet.core.nodule import Nodule
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.core.words import counted, joined

_CONSTANT = -6.7892
_A_YEAR = 0.0287
_MEAN_AGE = 62
_FEMALE = 0.6011
_FAMILY_HISTORY = 0.2961
_EMPHYSEMA = 0.2953
_SIZE = -5.3854
_MEAN_SIZE_TERM = 1.58113883
_TYPE = {"solid": 0.0, "part-solid": 0.377, "non-solid": -0.1276}
_UPPER_LOBE = 0.6581
_A_NODULE = -0.0824
_MEAN_COUNT = 4
_SPICULATED = 0.7729

_FITTED_FROM_YEARS = 50
_FITTED_TO_YEARS = 75
_FITTED_TO_MM = 30
_SMALLEST_MM = 0.1
_LIKELY = 0.5
_CALCIFIED = "not computed: the model does not apply to calcified nodules"


def _is_spiculated(nodule: Nodule) -> bool:
    return (nodule.spiculated or 0) >= _LIKELY


def brock_risk(nodule: Nodule, patient: RiskFactors, count: int) -> float | None:
    """From 0 to 1, for one of `count` nodules in a scan. None without an age or a sex; another unknown counts as no."""
    if patient.age is None or patient.sex is None:
        return None
    centimetres = max(nodule.long_axis_mm, _SMALLEST_MM) / 10
    terms = {
        _FEMALE: patient.sex == "female",
        _FAMILY_HISTORY: patient.family_history,
        _EMPHYSEMA: patient.emphysema,
        _UPPER_LOBE: nodule.lobe in ("RUL", "LUL"),
        _SPICULATED: _is_spiculated(nodule),
    }
    logit = _CONSTANT + sum(coefficient for coefficient, holds in terms.items() if holds)
    logit += _A_YEAR * (patient.age - _MEAN_AGE)
    logit += _SIZE * (centimetres**-0.5 - _MEAN_SIZE_TERM)
    logit += _TYPE[nodule.type or "solid"]
    logit += _A_NODULE * (count - _MEAN_COUNT)
    return 1 / (1 + math.exp(-logit))


def _yes_or_no(name: str, value: bool | None) -> str:
    if value is None:
        return f"{name} unknown (taken as no)"
    return name if value else f"no {name}"


def inputs_in_words(nodule: Nodule, patient: RiskFactors, count: int) -> str:
    """What went into a nodule's risk, and where the model was not fitted; or else what is missing."""
    if patient.age is None or patient.sex is None:
        missing = [name for name in ("age", "sex") if getattr(patient, name) is None]
        return f"not computed: the patient's {joined(missing)} {'is' if len(missing) == 1 else 'are'} missing"
    inputs = [
        f"age {patient.age:g}",
        patient.sex,
        _yes_or_no("family history", patient.family_history),
        _yes_or_no("emphysema", patient.emphysema),
        f"{nodule.long_axis_mm:g} mm long",
        nodule.type or "type unknown (taken as solid)",
        nodule.lobe or "lobe unknown (taken as not upper)",
        _yes_or_no("spiculation", None if nodule.spiculated is None else _is_spiculated(nodule)),
        counted(count, "nodule"),
    ]
    limits = []
    if not _FITTED_FROM_YEARS <= patient.age <= _FITTED_TO_YEARS:
        limits.append(f"ages of {_FITTED_FROM_YEARS} to {_FITTED_TO_YEARS}")
    if nodule.long_axis_mm > _FITTED_TO_MM:
        limits.append(f"nodules up to {_FITTED_TO_MM} mm")
    if nodule.change:
        limits.append("baseline scans")
    outside = f"; outside the model's range, which is {joined(limits)}" if limits else ""
    return ", ".join(inputs) + outside


def with_risks(findings: Findings, previously_graded: Collection[str] = ()) -> Findings:
    """Each nodule says whether it is graded; those that are, and are not calcified, get a risk and count in others'.

    `previously_graded` are the ids of nodules that are credible in an earlier scan.
    """
    patient = findings.risk_factors
    gradable = {nodule.id for nodule in findings if nodule.id in previously_graded or is_gradable(nodule, findings)}
    count = sum(nodule.id in gradable and not nodule.is_benignly_calcified for nodule in findings)
    nodules = []
    for nodule in findings:
        if nodule.id not in gradable:
            nodules.append(replace(nodule, is_graded=False, brock_risk=None, brock_inputs=None))
            continue
        if nodule.is_benignly_calcified:
            nodules.append(replace(nodule, is_graded=True, brock_risk=None, brock_inputs=_CALCIFIED))
            continue
        risk = brock_risk(nodule, patient, count)
        rounded = None if risk is None else round(risk, 5)
        inputs = inputs_in_words(nodule, patient, count)
        nodules.append(replace(nodule, is_graded=True, brock_risk=rounded, brock_inputs=inputs))
    return replace(findings, nodules=tuple(nodules), grading_threshold=grading_threshold_of(findings))
