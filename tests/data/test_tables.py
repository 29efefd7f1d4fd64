import bz2
import csv
import gzip
import io
import lzma
import subprocess
import sys
import unicodedata
import zipfile

import duckdb
import numpy as np
import openpyxl
import pandas
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from phalanx import InputError
from phalanx.data.read import read
from phalanx.data.settings import DataSettings
from phalanx.data.tables.scan import database
from tests.data.sheets import HEADER, changed, encoded, patients, set_up, text, write

ROWS = patients()
CLEAN = text(ROWS)
LINES = CLEAN.splitlines(keepends=True)
COMMAS = changed(ROWS, 1, lambda cell: cell.replace(".", ","))


def grouped(cell):
    return cell and f"{float(cell):,.2f}"


def with_line(number, line):
    return "".join([*LINES[: number - 1], line + "\n", *LINES[number - 1 :]])


@pytest.fixture(scope="module")
def expected():
    """The encoding by pandas and scikit-learn."""
    frame = pandas.read_csv(io.StringIO(CLEAN))
    frame["ward"] = frame["ward"].str.lower()
    numbers = make_pipeline(StandardScaler(), SimpleImputer())
    steps = (numbers, ["age", "dose"]), (OneHotEncoder(), ["ward"]), (StandardScaler(), ["smoker"])
    features = make_column_transformer(*steps).fit_transform(frame)
    return np.column_stack([features, frame["outcome"] == "yes"])


SPELLINGS = {
    "clean": CLEAN,
    "semicolons": text(ROWS, delimiter=";"),
    "tabs": text(ROWS, delimiter="\t"),
    "bars": text(ROWS, delimiter="|"),
    "no header": text(ROWS, None),
    "title": "Export\n" + CLEAN,
    "title with commas": 'Patients, "2024\nExported,today\n\n'.replace('"', "") + CLEAN,
    "padded title": "Export,,,,\n,,,,\n" + CLEAN,
    "title without header": "Export\n\n" + text(ROWS, None),
    "title and semicolons": "Export, final, really\n" + text(ROWS, delimiter=";"),
    "separator line": "sep=;\n" + text(ROWS, delimiter=";"),
    "byte-order mark": "\ufeff" + CLEAN,
    "blank rows": "\n" + "".join(LINES[:5]) + "\n,,,,\n  \n" + "".join(LINES[5:]) + "\n,,,,\n",
    "windows": text(ROWS, lineterminator="\r\n"),
    "old mac": text(ROWS, lineterminator="\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 9).rstrip(),
    "quoted": text(ROWS, quoting=csv.QUOTE_ALL),
    "single quotes": text(ROWS, quoting=csv.QUOTE_ALL, quotechar="'"),
    "spaces": CLEAN.replace(",", " , "),
    "space before quotes": text(ROWS, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator, no header": text(ROWS, None).replace("\n", ",\n"),
    "row numbers": text([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "decimal comma": text(COMMAS, delimiter=";"),
    "decimal comma, no header": text(COMMAS, None, delimiter=";"),
    "decimal comma in quotes": text(COMMAS),
    "thousands commas": text(changed(ROWS, 1, grouped)),
    "thousands points": text(
        changed(ROWS, 1, lambda c: grouped(c).translate(str.maketrans(",.", ".,"))), delimiter=";"
    ),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "NA": text(changed(ROWS, 1, lambda cell: cell or "NA")),
    "question marks": text(changed(ROWS, 1, lambda cell: cell or "?")),
    "nan": text(changed(ROWS, 1, lambda cell: cell or "nan")),
    "letter case": CLEAN.replace("west", "WEST", 5).replace("yes", "Yes", 3),
    "full stops": CLEAN.replace("west", "west.", 2).replace("yes", "yes.", 3),
    "separate accents": "".join(LINES[:9]) + unicodedata.normalize("NFD", "".join(LINES[9:])),
    "ones and zeros": CLEAN.replace("True", "1").replace("False", "0.0"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_inputs(tmp_path, expected, name):
    np.testing.assert_allclose(
        encoded(write(tmp_path / "t.csv", SPELLINGS[name])), expected, atol=1e-12
    )


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("export/t.csv", content)
        archive.writestr("__MACOSX/export/._t.csv", "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("t.csv.gz", gzip.compress),
        ("t.CSV.bz2", bz2.compress),
        ("t.data.xz", lzma.compress),
        ("t.zip", zipped),
        ("it's [1] *.txt", bytes),
    ],
)
def test_compressed_and_oddly_named_files(tmp_path, expected, name, pack):
    found = encoded(write(tmp_path / name, pack(CLEAN.encode())))
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_parquet(tmp_path, expected):
    source, target = write(tmp_path / "t.csv", CLEAN), tmp_path / "ward=x" / "t[1].parquet"
    target.parent.mkdir()
    types = {"outcome": "varchar", "dose": "decimal(9, 2)"}
    duckdb.read_csv(source, dtype=types).write_parquet(str(target))
    np.testing.assert_allclose(encoded(str(target)), expected, atol=1e-12)


def test_workbook(tmp_path, expected):
    book, path = openpyxl.Workbook(), str(tmp_path / "t.xlsx")
    for row in [["Export"], [], HEADER]:
        book.active.append(row)
    for age, dose, ward, smoker, outcome in ROWS:
        book.active.append(
            [int(age), float(dose) if dose else None, ward, smoker == "True", outcome]
        )
    notes = book.create_sheet("Notes")
    book.save(path)
    np.testing.assert_allclose(encoded(path), expected, atol=1e-12)

    notes.append(["Checked"])
    book.active["A9"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(InputError, match=r"several sheets; set data\.sheet"):
        encoded(path)
    with pytest.raises(InputError, match="row 9, column 'age'"):
        encoded(path, sheet="Sheet")


THOUSANDS = text(changed(ROWS, 0, lambda age: f"{age},000"), delimiter=";").replace(".", "")
UNDOTTED = text(changed(ROWS, 0, lambda age: f"{age}000"), delimiter=";").replace(".", "")


@pytest.mark.parametrize(
    ("content", "key", "value", "meant"),
    [
        (THOUSANDS, "decimal", ".", UNDOTTED),
        (CLEAN.encode("cp1252"), "encoding", "cp1252", CLEAN),
        (CLEAN.encode("utf-16"), "encoding", "utf-16", CLEAN),
        (CLEAN.encode("utf-16-le"), "encoding", "utf-16-le", CLEAN),
        (text(ROWS, range(5)), "header", True, CLEAN),
        (text(ROWS, delimiter=" "), "delimiter", " ", CLEAN),
        (text(changed(ROWS, 1, lambda cell: cell or "-")), "missing", ["-"], CLEAN),
    ],
    ids=lambda value: str(value)[:9],
)
def test_an_ambiguous_file_names_the_key_that_settles_it(tmp_path, content, key, value, meant):
    path = write(tmp_path / "t.csv", content)
    with pytest.raises(InputError, match=rf"t\.csv.*data\.{key}"):
        encoded(path)
    truth = encoded(write(tmp_path / "meant.csv", meant))
    np.testing.assert_allclose(encoded(path, **{key: value}), truth, atol=1e-12)


LONG = "".join(LINES[1:]) * 40
BAD = {
    "empty": ("", "holds no rows"),
    "blank": ("\n\n,,\n", "holds no rows"),
    "header only": (LINES[0], "no rows"),
    "short row": (with_line(9, "50,1.5,east,yes"), "line 9: the row does not have"),
    "short first row": (with_line(2, "50,1.5"), "line 2: the row does not have"),
    "short first row, no header": ("50,1.5\n" + text(ROWS, None), "line 1: the row does not have"),
    "long row": (with_line(9, "50,1,5,east,True,yes"), "line 9: the row does not have"),
    "long row far down": (CLEAN + LONG + "\n\n1,2,3,4,5,6,7,8\n", "line 2464: the row does not"),
    "after blank lines": ("Title\n\n" + with_line(9, '\n1,2,"a\nb",True,no\n1,2'), "line 14: the"),
    "open quote": (with_line(9, '50,1.5,"east,True,yes'), "line 9: .* a quote open"),
    "open quote at the end": (with_line(9, '50,1.5,east,True,"yes'), "line 9: .* a quote open"),
    "stray quotes": (with_line(9, '50,1,"east,True,no\n' * 2), "line 9: a quote is out of place"),
    "text": (with_line(9, "fifty,1.5,east,True,yes"), "line 9, column 'age'.*'fifty'"),
    "text far down": (CLEAN + LONG + "5,1_0,east,True,no", "line 2462, column 'dose'.*'1_0'"),
    "comment": (with_line(9, "#50,1.5,east,True,yes"), "line 9, column 'age'"),
    "infinity": (with_line(9, "50,inf,east,True,yes"), "line 9, column 'dose'"),
    "huge": (with_line(9, "50,1e300,east,True,yes"), "column 'dose', holds a number larger"),
    "units row": (with_line(2, "years,mg,-,True,-"), "line 2, column 'age'"),
    "percentages": (text(changed(ROWS, 0, lambda age: age + "%")), "line 2, column 'age'"),
    "no label": (with_line(9, "50,1.5,east,True,"), "line 9, column 'outcome': the label is miss"),
    "twin columns": (CLEAN.replace("dose", " AGE"), "two columns named"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_reported_with_its_place(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        encoded(write(tmp_path / "t.csv", content))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz", "t.zip", "t.xls", "absent"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(InputError, match=name):
        encoded(str(path) if name == "absent" else write(path, CLEAN))


def test_a_table_of_words_keeps_its_first_row_unless_it_is_a_header(tmp_path):
    words = [row[2:] for row in ROWS]
    for header in (None, HEADER[2:]):
        path = write(tmp_path / "t.csv", text(words, header))
        assert len(read(path, DataSettings()).labels) == len(ROWS)


def test_a_quote_that_first_appears_far_down(tmp_path):
    path = write(tmp_path / "t.csv", CLEAN + LONG * 12 + '50,1.5,"east, upper",True,yes\n')
    assert len(read(path, DataSettings()).labels) == 60 + 60 * 480 + 1


def test_identifiers_do_not_become_features(tmp_path):
    rows = [[f"P-{i}", 7 * i, *row] for i, row in enumerate(patients(1500))]
    _, schema = set_up(write(tmp_path / "t.csv", text(rows, ["name", "PatientId", *HEADER])))
    assert [column.name for column in schema.columns] == HEADER[:-1]
    assert "('name', 'PatientId'): they look like identifiers" in schema.notes[0]


def test_duckdb_fetches_no_extension():
    with database() as connection:
        for name in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert connection.execute("select current_setting(?)", [name]).fetchone() == (False,)


def test_only_tables_import_duckdb_and_pandas():
    code = "import sys, phalanx.data.read; sys.exit(bool({'duckdb', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
