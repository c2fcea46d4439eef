import re

import openpyxl
import pytest

from nodulenet.core.config import DataConfig
from nodulenet.core.errors import DataError
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.io.datasets.folder import with_tables
from nodulenet.io.datasets.records import phantom_dataset
from nodulenet.io.marks import Annotation, read_annotations
from nodulenet.io.patients import read_patients
from nodulenet.io.tables import as_text_cell, read_ids

CLEAN = "seriesuid,coordX,coordY,coordZ,diameter_mm\n007,-1.5,2.25,3,4.5\nü.1,1e1,0,-7.125,10\n"
EXPECTED = {"007": [Annotation((-1.5, 2.25, 3), 4.5)], "ü.1": [Annotation((10, 0, -7.125), 10)]}
REVERSED = "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines())
VARIANTS = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("ü,", "ü.").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "a typographic minus": CLEAN.replace("-", "\u2212").encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "letter case": CLEAN.replace("seriesuid", "Series UID").replace("coord", "COORD").encode(),
    "column order": REVERSED.encode(),
    "blank rows and a title": ('My "nodules", 2024\n\n' + CLEAN.replace("\n", "\n,,,,\n\n")).encode(),
    "spaces and quotes": CLEAN.replace(",", " , ").replace("2.25 ", '"2,25"').encode(),
    "joined files": (CLEAN + CLEAN.splitlines()[0]).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_reads_as_the_clean_file(tmp_path, variant):
    (tmp_path / "t.csv").write_bytes(VARIANTS[variant])
    assert read_annotations(tmp_path / "t.csv") == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4.5", "4,5", "line 2: 6 values under 5"),
        ("4.5", "4.5 mm", "line 2: 'diameter_mm' is '4.5 mm'"),
        ("4.5", "-1", "line 2: .*positive"),
        ("1e1", "nan", "line 3: 'coordX'"),
        (",10\n", "\n", "line 3: 'diameter_mm' is empty"),
        ("4.5", '"4.5', "line 2: a quote opens"),
        ("ü.1", "Total", "line 3: 'Total' looks like"),
        ("coordY", "y", "line 1: no column named coordY"),
        ("_mm", "_mm,COORDX", "two columns"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, old, new, message):
    (tmp_path / "t.csv").write_text(CLEAN.replace(old, new), encoding="utf-8")
    with pytest.raises(DataError, match=message):
        read_annotations(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "content", [*map(CLEAN.encode, ("cp1252", "utf-16", "utf-16-le")), b"PK\x03\x04\x14\0\x06\0\xa1"]
)
def test_what_is_not_utf_8_says_how_to_save_it(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(DataError, match='Save the table as "CSV UTF-8"'):
        read_annotations(tmp_path / "t.csv")


def test_a_short_cyrillic_name_is_not_garbled(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN.replace("ü.1", "Ли"), encoding="utf-8")
    assert list(read_annotations(tmp_path / "t.csv")) == ["007", "Ли"]


@pytest.mark.parametrize("text", ["01\r\na b\r\n\r\n01\r\n", "status;SeriesUID\nx;01\ny;a b\n"])
def test_id_lists(tmp_path, text):
    (tmp_path / "ids.csv").write_text(text)
    assert read_ids(tmp_path / "ids.csv") == ["01", "a b"]


def test_a_fault_in_a_bare_list_names_its_own_line(tmp_path):
    (tmp_path / "ids.csv").write_text("a\nb\nc,d\n")
    with pytest.raises(DataError, match="line 3"):
        read_ids(tmp_path / "ids.csv")


def test_formula_like_ids_survive_a_round_trip(tmp_path):
    ids = ["=1+1", "'=x", "-3", "@a", "'plain"]
    (tmp_path / "ids.csv").write_text("\n".join(map(as_text_cell, ids)))
    assert all(as_text_cell(name).startswith("'") for name in ids) and read_ids(tmp_path / "ids.csv") == ids


PATIENT = {"007": RiskFactors(64, "female", True, False)}


@pytest.mark.parametrize(
    "text",
    [
        "Patient ID,Age (years),Gender,Family history of lung cancer,Emphysema (Y/N)\n007,064Y,F,Y,n",
        "PatientID;PatientAge;PatientSex;family_hx;emphysema\n007;64 years;female;1,0;0,0",
        'id,"Age\n(years)",sex,family_history,emphysema,notes\n007,64.0,f,1.0,FALSE,"seen twice,\nonce, in May, here"',
    ],
)
def test_patients_as_clinics_list_them(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert read_patients(tmp_path / "t.csv") == PATIENT


def test_unknown_is_unknown(tmp_path):
    (tmp_path / "t.csv").write_text("id,age,sex,family_history\na,unknown,O,Unknown")
    assert read_patients(tmp_path / "t.csv") == {"a": RiskFactors()}


@pytest.mark.parametrize("title", ["Age (months)", "Family history of breast cancer", "emphysma", "Sex at birth"])
def test_a_header_that_only_resembles_ours_is_refused_by_name(tmp_path, title):
    (tmp_path / "t.csv").write_text(f"id,{title},stage,pack years\na,1,2,3")
    with pytest.raises(DataError, match=re.escape(f"'{title}' may or may not")):
        read_patients(tmp_path / "t.csv")


def test_the_case_list_knows_the_same_names(tmp_path):
    def listed(header):
        (tmp_path / "cases.csv").write_text(f"{header}\nphantom-0,p,Y,3")
        return with_tables(phantom_dataset(1), tmp_path, DataConfig()).records[0]

    record = listed("Series Instance UID,patient_id,partly_labeled,CV fold")
    assert (record.patient, record.partly_labelled, record.fold, record.values) == ("p", True, 3, {})
    assert listed("seriesuid,site,smoker,patient_age").values == {"site": "p", "smoker": 1, "patientage": 3}
    with pytest.raises(DataError, match="'Patient name' may or may not mean 'patient'"):
        listed("seriesuid,Patient name,a,b")
    with pytest.raises(DataError, match="'subject' and 'patient_id'"):
        listed("seriesuid,subject,patient_id,b")


def test_types_as_they_are_spelt(tmp_path):
    header = CLEAN.splitlines()[0]
    (tmp_path / "t.csv").write_text(f"{header},Nodule type\na,0,0,0,5,Part solid\na,0,0,0,5,Ground-glass")
    assert [each.type for each in read_annotations(tmp_path / "t.csv", with_values=True)["a"]] == [
        "part-solid",
        "non-solid",
    ]


def test_ditto_marks_do_not_swallow_a_row(tmp_path):
    (tmp_path / "t.csv").write_text('id,age,note\na,60,"\nb,61,"\n')
    with pytest.raises(DataError, match="line 2: a quote opens"):
        read_patients(tmp_path / "t.csv")


def test_an_excel_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Patients")
    for row in (
        [],
        [None, "Our cohort"],
        [None, "ID", "Age", "Sex", "Family history", "Emphysema"],
        [None, 7, 64.0, "F", True, 0],
        [None, "b", None, "M"],
    ):
        sheet.append(row)
    sheet["B4"].number_format = "000"
    sheet.merge_cells("C4:C5")
    book.save(tmp_path / "t.xlsx")
    assert read_patients(tmp_path / "t.xlsx") == PATIENT | {"b": RiskFactors(64, "male")}
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match="could each be the table"):
        read_patients(tmp_path / "t.xlsx")
    sheet["C4"] = "=60+4"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match="formula in C4"):
        read_patients(tmp_path / "t.xlsx")


def test_a_huge_table_is_refused_unread(tmp_path):
    with open(tmp_path / "t.csv", "wb") as file:
        file.truncate(6 * 2**30)
    with pytest.raises(DataError, match="larger than 256 MiB"):
        read_ids(tmp_path / "t.csv")
