"""`report.txt`: findings and impression, as a radiologist would dictate them. It names no patient."""

from pathlib import Path

from nodulenet.core.about import NOTICE
from nodulenet.core.errors import own_words
from nodulenet.core.files import write_text
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import ATTRIBUTES, Nodule
from nodulenet.core.words import counted
from nodulenet.reporting.remarks import by_importance, emphysema_in_words
from nodulenet.reporting.result import Result

_MASS_ABOVE_MM = 30
_SURE_LOBE_FROM = 0.75
_MOST_DICTATED = 12
_MOST_IN_IMPRESSION = 3
_LUNG_RADS_ORDER = ("4B", "4A", "3", "2")


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:].rstrip(".") + "."


def _named(nodule: Nodule) -> str:
    """Such as "12.3 mm solid nodule in the right upper lobe"."""
    noun = "mass" if nodule.mean_diameter_mm > _MASS_ABOVE_MM else "nodule"
    name = " ".join(filter(None, [f"{nodule.mean_diameter_mm} mm", nodule.type, noun]))
    if not nodule.site:
        return name
    is_lobe_unsure = nodule.lobe_probability is not None and nodule.lobe_probability < _SURE_LOBE_FROM
    return f"{name}, probably in the {nodule.site}" if is_lobe_unsure else f"{name} in the {nodule.site}"


def _image_of(nodule: Nodule, findings: Findings) -> str:
    series = findings.source.get("series_number") or ""
    image = f"image {nodule.slice_number}"
    return f"series {series}, {image}" if series.isdecimal() else image


def _finding(nodule: Nodule, findings: Findings) -> str:
    sizes = f"{nodule.long_axis_mm} x {nodule.short_axis_mm} mm, {nodule.volume_mm3} mm³"
    sentences = [f"nodule {nodule.label}: {_named(nodule)} ({_image_of(nodule, findings)}); {sizes}"]
    if nodule.type == "part-solid" and nodule.solid_diameter_mm is not None:
        longest = f", {nodule.solid_long_axis_mm} mm at its longest" if nodule.solid_long_axis_mm else ""
        sentences.append(f"its solid component is {nodule.solid_diameter_mm:.1f} mm{longest}")
    if nodule.is_graded is False:
        sentences.append(f"not graded: its probability of being a nodule is only {nodule.probability:.2f}")
    elif nodule.change:
        sentences.append(nodule.change)
    if nodule.brock_risk is not None:
        sentences.append(f"Brock risk {ATTRIBUTES['brock_risk'].in_words(nodule.brock_risk)}")
    if nodule.category in _LUNG_RADS_ORDER:
        sentences.append(f"Lung-RADS {nodule.category}")
    return " ".join(map(_sentence, sentences))


def _nothing_found(findings: Findings) -> str:
    if findings.lungs_wholly_searched:
        return "No pulmonary nodule was found."
    return "Nothing was found in the part that was searched. The lungs were not wholly searched."


def _findings_section(findings: Findings) -> list[str]:
    nodules = by_importance(findings)
    lines = [_finding(nodule, findings) for nodule in nodules[:_MOST_DICTATED]] or [_nothing_found(findings)]
    if rest := nodules[_MOST_DICTATED:]:
        largest = max(nodule.mean_diameter_mm for nodule in rest)
        lines.append(f"And {counted(len(rest), 'more finding')}, of up to {largest} mm.")
    lines += filter(None, [emphysema_in_words(findings)])
    return lines + [f"Limitation: {warning}" for warning in findings.warnings]


def _leading(findings: Findings) -> list[Nodule]:
    """The graded nodules: those that set the category first, and then those that grow or are new."""
    category = findings.assessment["category"] if findings.assessment else ""

    def rank(nodule: Nodule) -> tuple[bool, bool]:
        sets_category = nodule.category is not None and category.endswith(nodule.category)
        return not sets_category, not (nodule.change or "").startswith(("growing", "new"))

    return sorted((nodule for nodule in by_importance(findings) if nodule.is_graded is not False), key=rank)


def _impression(findings: Findings) -> list[str]:
    graded = _leading(findings)
    lines = []
    for nodule in graded[:_MOST_IN_IMPRESSION]:
        change = (nodule.change or "").split(",")[0]
        is_plain_change = change in ("growing", "new", "stable", "shrinking")
        lines.append(_sentence(f"{_named(nodule)}, {change}" if is_plain_change else _named(nodule)))
    if len(graded) > _MOST_IN_IMPRESSION:
        lines.append(f"And {counted(len(graded) - _MOST_IN_IMPRESSION, 'further nodule')}.")
    if doubtful := [nodule for nodule in findings if nodule.is_graded is False]:
        largest = max(nodule.mean_diameter_mm for nodule in doubtful)
        lines.append(f"{counted(len(doubtful), 'doubtful finding')} of up to {largest} mm, not graded.")
    if not len(findings):
        lines.append(_nothing_found(findings))
    elif findings.lungs_wholly_searched is False and not findings.assessment:
        lines.append("The lungs were not wholly searched.")
    if exam := findings.assessment:
        advice = f": {exam['next_step']}" if exam.get("next_step") else ""
        lines += [f"{exam['name']}: {exam['category']}{advice}.", *exam["for_the_reader"]]
    return lines


def report_text(findings: Findings) -> str:
    """The whole text. What a message quotes from the scan's files is left out."""
    sections = {
        "COMPARISON": list(findings.comparison) or ["None."],
        "FINDINGS": _findings_section(findings),
        "IMPRESSION": _impression(findings),
    }
    blocks = ["\n".join([f"{title}:", *lines]) for title, lines in sections.items()]
    signed = [findings.review or "No reader has reviewed this.", *findings.since_review]
    return own_words("\n\n".join([*blocks, "\n".join([*signed, NOTICE])])) + "\n"


def write_report_text(result: Result, path: Path) -> None:
    """In UTF-8."""
    write_text(path, report_text(result.findings))
