import pytest

from nodulenet.core.errors import DataError
from nodulenet.io.marks import Annotation, read_annotations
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
