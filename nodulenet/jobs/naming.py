"""Ids for a batch's scans: safe as folder names everywhere, and no other input's, in this run or an earlier one."""

import os
import re
from dataclasses import replace
from itertools import count
from pathlib import Path

from nodulenet.core.errors import ScanError, UsageError
from nodulenet.core.output_kinds import CASE_RECORD, FOLLOWUP_FILES, INDEX, PREDICTIONS, RESULT_FILES, REVIEWED, STATUS
from nodulenet.io.cases import Case
from nodulenet.io.dicom.files import read_headers
from nodulenet.reporting.results.adding import move_case
from nodulenet.reporting.results.case import DECISIONS, CaseFolder
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.records import Input

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\\ud800-\udfff<>:"|?*]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"^(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]|conin\$|conout\$)(?= *(\.|$))", re.IGNORECASE)
_LONGEST_NAME_BYTES = 200
_MOST_BYTES_A_LETTER = 4
_FIELD = re.compile(r"\{([^{}]*)\}")
_PATH_FIELDS = {"name": -1, "parent": -2, "grandparent": -3}


def _path_part(field: str) -> int | None:
    return int(field) if re.fullmatch(r"-[1-9]\d*", field) else _PATH_FIELDS.get(field)


def _check_template(template: str) -> None:
    from pydicom.datadict import tag_for_keyword  # slow to import, and a NIfTI file does not need it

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
    """The text, changed as little as every file system allows."""
    short = text
    if len(text) > _LONGEST_NAME_BYTES // _MOST_BYTES_A_LETTER:
        short = text.encode(errors="surrogatepass")[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    return _WINDOWS_DEVICE.sub(r"\1_", _UNSAFE.sub("_", short)) or "scan"


def input_of(case: Case, root: Path) -> Input:
    """What the results folder at `root` keeps of a case's whereabouts."""
    path, patient, study = case.identity()
    is_on_same_drive = Path(path).drive == root.resolve().drive
    relative = os.path.relpath(path, root.resolve()) if is_on_same_drive else None
    fingerprint = case.fingerprint()
    return Input(
        given=str(case.path), path=path, relative=relative, patient=patient, study=study, fingerprint=fingerprint
    )


def _is_same_scan(known: Input, source: Input) -> bool:
    """Wherever each of them lies."""
    is_same_study = bool(source.study) and (known.patient, known.study) == (source.patient, source.study)
    return is_same_study or (source.fingerprint is not None and known.fingerprint == source.fingerprint)


def _may_use(known: Input | None, source: Input, is_readable: bool, root: Path) -> bool:
    """Whether a case's folder is this input's: at the same path, or the same scan moved."""
    if known is None:  # Its record is lost, and the name is all there is to go by.
        return True
    if source.path in known.real_paths(root):
        # One zip or folder may hold several studies of a patient.
        is_same_study = known.study.split()[:1] in ([], source.study.split()[:1])
        is_same_patient = known.patient == source.patient
        return not is_readable or (is_same_patient and is_same_study) or _is_same_scan(known, source)
    return _is_same_scan(known, source) and known.is_gone(root)


def _check_case_folder(case: Case, folder: CaseFolder, is_known: bool) -> None:
    """Raises `UsageError` if writing a case's results would touch its input, or a user's files of the same names."""
    if folder.path.is_file():
        raise UsageError(
            f"{folder.path}: a file has the name of this scan's results. Give another folder.", "-o, --name"
        )
    if not is_known and folder.path.exists():
        if any(path.resolve().is_relative_to(folder.path.resolve()) for path in (case.path, *case.files())):
            raise UsageError(
                f"{folder.path}: it holds the input, so it cannot hold its results. Give another folder.", "-o, --name"
            )
        folder.manifest.check_free([*RESULT_FILES, DECISIONS])


def placed(cases: list[Case], results: ResultsFolder, template: str | None = None) -> list[tuple[Case, Input]]:
    """Each distinct case with its id, and its input. The result of an input that was renamed is renamed with it."""
    if template is not None:
        _check_template(template)
    root = results.root
    results.upgrade()
    results.attempts.forget_gone()
    owners = {name: entry.record.input if entry.record else None for name, entry in results.catalogue.entries().items()}
    gone = {name: known for name, known in owners.items() if known and known.is_gone(root)}
    folders = {name.casefold(): name for name in owners}  # Some file systems know no letter case.
    unique = {case.identity(): _with_template(case, template) for case in cases}
    taken = {PREDICTIONS, STATUS, INDEX, REVIEWED, *FOLLOWUP_FILES}
    places = {}
    for identity, case in sorted(unique.items()):
        source = input_of(case, root)
        stem = folder_name(case.id)
        for name in (stem if number == 1 else f"{stem}-{number}" for number in count(1)):
            holder = folders.get(name.casefold())
            is_usable = holder is None or _may_use(owners[holder], source, case.problem is None, root)
            if is_usable and name.casefold() not in taken:
                break
        former = holder or next((old for old, known in gone.items() if _is_same_scan(known, source)), None)
        is_known = holder is not None and (root / holder / CASE_RECORD).exists()
        _check_case_folder(case, CaseFolder(root, holder or name), is_known or bool(holder and owners[holder]))
        if former is not None and former != name:
            if holder is None and (root / name).exists():
                raise UsageError(f"{root / name}: it is in the way of the renamed scan's results. Move it away.")
            move_case(CaseFolder(root, former), name)
            del folders[former.casefold()]
        gone.pop(former or name, None)
        taken.add(name.casefold())
        places[identity] = replace(case, id=name), source.but(is_numbered=name != stem)
    return [places[identity] for identity in unique]
