"""`report.txt`: findings and impression, as a radiologist would dictate them. It names no patient."""

from pathlib import Path

from nodulenet.core.about import NOTICE
from nodulenet.core.calcification import MASS_ABOVE_MM
from nodulenet.core.errors import own_words
from nodulenet.core.files import write_text
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import ATTRIBUTES, Nodule
from nodulenet.core.output_kinds import REVIEWED
from nodulenet.core.shape import AXIAL
from nodulenet.core.words import counted
from nodulenet.followup.guidelines import lung_rads
from nodulenet.reporting.remarks import by_importance, by_need_to_show, emphysema_in_words, has_changed
from nodulenet.reporting.result import Result

_MARKED_EMPHYSEMA_PERCENT = 10
SUPERSEDED = "A reader has since reviewed this scan or an earlier one."
_SURE_LOBE_FROM = 0.75
_MOST_DICTATED = 12
_MOST_IN_IMPRESSION = 3


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:].rstrip(".") + "."


def _named(nodule: Nodule) -> str:
    """Such as "12.3 mm solid nodule in the right upper lobe"."""
    noun = "mass" if nodule.mean_diameter_mm > MASS_ABOVE_MM else "nodule"
    kind = "calcified" if nodule.is_benignly_calcified else nodule.type
    name = " ".join(filter(None, [f"{nodule.mean_diameter_mm} mm", kind, noun]))
    if not nodule.site:
        return name
    is_lobe_unsure = nodule.lobe_probability is not None and nodule.lobe_probability < _SURE_LOBE_FROM
    return f"{name}, probably in the {nodule.site}" if is_lobe_unsure else f"{name} in the {nodule.site}"


def _image_of(nodule: Nodule, findings: Findings) -> str:
    series = findings.source.get("series_number") or ""
    image = f"image {nodule.slice_number}"
    return f"series {series}, {image}" if series.isdecimal() else image


def _finding(nodule: Nodule, findings: Findings) -> str:
    plane = "" if nodule.plane == AXIAL else f" in the {nodule.plane} plane"
    sizes = f"{nodule.long_axis_mm} x {nodule.short_axis_mm} mm{plane}, {nodule.volume_mm3} mm³"
    title = f"doubtful finding {nodule.label}: possible" if nodule.is_graded is False else f"nodule {nodule.label}:"
    sentences = [f"{title} {_named(nodule)} ({_image_of(nodule, findings)}); {sizes}"]
    if nodule.calcification not in (None, "none"):
        sentences.append(f"its pattern of calcification is {nodule.calcification}")
    if nodule.type == "part-solid" and nodule.solid_diameter_mm is not None:
        longest = f", {nodule.solid_long_axis_mm} mm at its longest" if nodule.solid_long_axis_mm else ""
        sentences.append(f"its solid component is {nodule.solid_diameter_mm:.1f} mm{longest}")
    if nodule.is_graded is False:
        sentences.append(f"it is not graded, since its probability of being a nodule is only {nodule.probability:.2f}")
    elif nodule.change:
        sentences.append(nodule.change)
    if nodule.brock_risk is not None:
        sentences.append(f"Brock risk {ATTRIBUTES['brock_risk'].in_words(nodule.brock_risk)}")
    if nodule.category in lung_rads.CATEGORIES:
        sentences.append(f"Lung-RADS {nodule.category}")
    return " ".join(map(_sentence, sentences))


def _nothing_found(findings: Findings) -> str:
    if findings.lungs_wholly_searched:
        return "No pulmonary nodule was found."
    return "Nothing was found in the part that was searched. The lungs were not wholly searched."


def _named_and_rest(ordered: list[Nodule], most: int) -> tuple[list[Nodule], list[Nodule]]:
    """Those that get a line of their own, and those that are only counted. A growing or new one is always named."""
    named = {each.id for index, each in enumerate(by_need_to_show(ordered)) if index < most or has_changed(each)}
    return [each for each in ordered if each.id in named], [each for each in ordered if each.id not in named]


def _findings_section(findings: Findings) -> list[str]:
    named, rest = _named_and_rest(by_importance(findings), _MOST_DICTATED)
    lines = [_finding(nodule, findings) for nodule in named] or [_nothing_found(findings)]
    if rest:
        largest = max(nodule.mean_diameter_mm for nodule in rest)
        lines.append(f"And {counted(len(rest), 'more finding')}, of up to {largest} mm.")
    lines += filter(None, [emphysema_in_words(findings)])
    return lines + [f"Limitation: {warning}" for warning in findings.warnings]


def _marked_emphysema(findings: Findings) -> list[str]:
    measured = findings.emphysema
    if not measured or (measured["percent"] or 0) < _MARKED_EMPHYSEMA_PERCENT:
        return []
    share = f"Marked emphysema by density: {measured['percent']:.0f}% of the lungs is under -950 HU."
    return [" ".join([share, *measured["notes"]])]


def _impression(findings: Findings) -> list[str]:
    graded = [nodule for nodule in by_importance(findings) if nodule.is_graded is not False]
    named, rest = _named_and_rest(graded, _MOST_IN_IMPRESSION)
    lines = []
    for nodule in named:
        change = (nodule.change or "").split(",")[0]
        is_plain_change = change in ("growing", "new", "stable", "shrinking")
        lines.append(_sentence(f"{_named(nodule)}, {change}" if is_plain_change else _named(nodule)))
    if rest:
        lines.append(f"And {counted(len(rest), 'further nodule')}.")
    if doubtful := [nodule for nodule in findings if nodule.is_graded is False]:
        largest = max(nodule.mean_diameter_mm for nodule in doubtful)
        lines.append(f"Doubtful and not graded: {counted(len(doubtful), 'finding')} of up to {largest} mm.")
    if not len(findings):
        lines.append(_nothing_found(findings))
    elif findings.lungs_wholly_searched is False and not findings.assessment:
        lines.append("The lungs were not wholly searched.")
    lines += _marked_emphysema(findings)
    if exam := findings.assessment:
        advice = f": {exam['next_step']}" if exam.get("next_step") else ""
        lines += [f"{exam['name']}: {exam['category']}{advice}.", _sentence(exam["row"]), *exam["for_the_reader"]]
    return lines


def report_text(findings: Findings, is_superseded: bool = False) -> str:
    """The whole text. What a message quotes from the scan's files is left out."""
    sections = {
        "COMPARISON": list(findings.comparison) or ["None."],
        "FINDINGS": _findings_section(findings),
        "IMPRESSION": _impression(findings),
    }
    blocks = ["\n".join([f"{title}:", *lines]) for title, lines in sections.items()]
    signed = [findings.review or "No reader has reviewed this.", *findings.since_review]
    if is_superseded:
        blocks.insert(0, f"SUPERSEDED: {SUPERSEDED} The current report is in the folder {REVIEWED}/.")
        signed = ["These are the model's findings, before any review."]
    return own_words("\n\n".join([*blocks, "\n".join([*signed, NOTICE])])) + "\n"


def write_report_text(result: Result, path: Path) -> None:
    """In UTF-8."""
    write_text(path, report_text(result.findings, bool(result.links.current)))
