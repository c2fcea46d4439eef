"""Ids for a batch's scans: safe as folder names everywhere, and no other input's, in this run or an earlier one."""

import os
import re
from dataclasses import replace
from itertools import count
from pathlib import Path

from pydicom.datadict import tag_for_keyword

from nodulenet.base.errors import ScanError, UsageError
from nodulenet.core.output_kinds import FOLLOWUP_FILES, INDEX, PREDICTIONS, RESULT_FILES, REVIEWED, STATUS
from nodulenet.core.result_folder import read_marker
from nodulenet.io.cases import Case
from nodulenet.io.dicom.files import read_headers

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\\ud800-\udfff<>:"|?*]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"^(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]|conin\$|conout\$)(?= *(\.|$))", re.IGNORECASE)
_FIELD = re.compile(r"\{([^{}]*)\}")
_PATH_FIELDS = {"name": -1, "parent": -2, "grandparent": -3}


def _path_part(field: str) -> int | None:
    return int(field) if re.fullmatch(r"-[1-9]\d*", field) else _PATH_FIELDS.get(field)


def _check_template(template: str) -> None:
    fields = _FIELD.findall(template)
    unknown = [field for field in fields if _path_part(field) is None and not (field and tag_for_keyword(field))]
    if unknown or not fields or set("{}") & set(_FIELD.sub("", template)):
        cause = f"has the unknown field {{{unknown[0]}}}" if unknown else "needs fields in pairs of braces"
        raise UsageError(
            f"The name template '{template}' {cause}. Use {{name}}, {{parent}}, {{grandparent}}, a part of the path "
            "from its end such as {-4}, or a DICOM keyword such as {PatientID} or {StudyDate}."
        )


def _filled(template: str, case: Case) -> str:
    parts = [*Path(os.path.abspath(case.path)).parts[1:-1], case.id]
    files = read_headers(list(case.locations[:1]))[0]

    def value(match: re.Match[str]) -> str:
        index = _path_part(match[1])
        if index is None:
            text = files[0].text(match[1]).strip() if files else ""
        else:
            text = parts[index] if -index <= len(parts) else ""
        if not text:
            raise ScanError(f"the name template asks for {match[0]}, and this scan has none. Use another template.")
        return text

    return _FIELD.sub(value, template)


def _with_template(case: Case, template: str | None) -> Case:
    try:
        return replace(case, id=_filled(template, case)) if template and not case.problem else case
    except ScanError as error:
        return replace(case, problem=str(error))


def folder_name(text: str) -> str:
    short = text.encode(errors="surrogatepass")[:200].decode(errors="ignore") if len(text) > 50 else text
    return _WINDOWS_DEVICE.sub(r"\1_", _UNSAFE.sub("_", short)) or "scan"


def _may_use(folder: Path, case: Case) -> bool:
    """Whether a result folder is free, or is this input's: at the same path, or the same study moved."""
    owner = read_marker(folder).get("input")
    if owner is None:
        return not any((folder / name).exists() for name in RESULT_FILES)
    path, patient, study = case.identity()
    if owner[0] == path:
        # One zip or folder may hold several studies of a patient.
        is_same_study = owner[2].split()[:1] in ([], study.split()[:1])
        return case.problem is not None or (owner[1] == patient and is_same_study)
    return bool(study) and owner[1:] == [patient, study] and not os.path.exists(owner[0])


def named(cases: list[Case], output: Path, template: str | None = None) -> tuple[list[Case], set[str]]:
    """Each distinct case with its id; and the ids that got a number, since their name was taken."""
    if template is not None:
        _check_template(template)
    unique = {case.identity(): _with_template(case, template) for case in cases}
    taken = {PREDICTIONS, STATUS, INDEX, REVIEWED, *FOLLOWUP_FILES}
    names = {}
    numbered = set()
    for identity, case in sorted(unique.items()):
        stem = folder_name(case.id)
        for name in (stem if number == 1 else f"{stem}-{number}" for number in count(1)):
            if name.casefold() not in taken and _may_use(output / name, case):
                break
        taken.add(name.casefold())
        names[identity] = name
        if name != stem:
            numbered.add(name)
    return [replace(case, id=names[identity]) for identity, case in unique.items()], numbered
