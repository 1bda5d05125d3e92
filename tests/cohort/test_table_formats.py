import gzip
import json
import pickle
import tracemalloc
import warnings
import zipfile

import pandas as pd
import pyreadstat
import pytest
import xlwt

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import is_table, read_table

FRAME = pd.DataFrame({"slide_id": ["007", "1e3", "é"], "case_id": [12, 13, 14], "x": [0.1, None, 0.0]})
ROWS = [["007", "12", "0.1"], ["1e3", "13", ""], ["é", "14", "0"]]
SINGLE = FRAME.astype({"x": "float32"})


def write_xls(frame, path):
    book = xlwt.Workbook()
    for name, visibility in (("hidden", 1), ("shown", 0)):
        sheet = book.add_sheet(name)
        sheet.visibility = visibility
        for row, cells in enumerate([frame.columns, *frame.to_numpy()[visibility:]]):
            for column, cell in enumerate(cells):
                sheet.write(row, column, None if pd.isna(cell) else cell)
    book.save(path)


def write_text(path):
    FRAME.to_csv(path, index=False, sep="\t" if ".tsv" in path.name else ",", float_format="%g")


WRITERS = {
    **dict.fromkeys(["t.tsv.gz", "t.csv.zip", "t.csv.bz2", "T.TXT.XZ"], write_text),
    **dict.fromkeys(["t.xlsx", "t.ods"], lambda path: FRAME.to_excel(path, index=False)),
    "t.xls": lambda path: write_xls(FRAME, path),
    "t.parquet": lambda path: SINGLE.set_index("slide_id").to_parquet(path),
    "t.feather": lambda path: FRAME.astype({"slide_id": "category", "x": "Float64"}).to_feather(path),
    "t.dta": lambda path: SINGLE.to_stata(path, write_index=False, version=118),
    "t.sav": lambda path: pyreadstat.write_sav(FRAME, path),
    "t.xpt": lambda path: pyreadstat.write_xport(FRAME, path),
    "rows.json": lambda path: FRAME.to_json(path, orient="records"),
    "columns.json.gz": lambda path: FRAME.set_index(FRAME.index + 5).to_json(path),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_cells_and_damage_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    table = read_table(path, ["slide_id"])
    assert is_table(name)
    assert (table.column("slide_id"), table.column("case_id")) == (["007", "1e3", "é"], ["12", "13", "14"])
    assert (table.numbers("x"), table.lines) == ([0.1, None, 0], [2, 3, 4])

    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UsageError, match=f"{name} is not a readable table"):
        read_table(path, ["slide_id"])


def test_long_ids_beside_gaps_nested_fields_and_coded_values(tmp_path):
    pd.DataFrame({"id": [2**53 + 1, None], "x": 1}, dtype=object).to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.json").write_text(json.dumps([{"id": 2**53 + 1}, {"demographic": {"vital_status": "Dead"}}]))
    for name in ("t.parquet", "t.json"):
        assert read_table(tmp_path / name, ["id"]).column("id") == ["9007199254740993", ""]
    assert read_table(tmp_path / "t.json", ["id"]).column("demographic.vital_status") == ["", "Dead"]

    codes = {"variable_value_labels": {"id": {1: "Alive", 2: "Dead"}}, "missing_ranges": {"id": [9]}}
    pyreadstat.write_sav(pd.DataFrame({"id": [2, 1, 9], "x": 1}), tmp_path / "t.sav", **codes)
    assert read_table(tmp_path / "t.sav", ["id"]).column("id") == ["Dead", "Alive", ""]


@pytest.mark.parametrize(
    "header",
    [
        "#Patient ID\tAge\n#Identifier\tAge in years\n#STRING\tNUMBER\n#1\t1\nPATIENT_ID\tAGE\n",  # cBioPortal
        "patient_id\tage\npatient_id\tage_at_diagnosis\nCDE_ID:2003301\tCDE_ID:2006657\n",  # TCGA's own files
        "#patient_id\tage\n",
    ],
)
def test_repositories_headers(tmp_path, header):
    (tmp_path / "t.txt").write_text(header + "TCGA-2J-AAB1\t65\n")
    assert read_table(tmp_path / "t.txt", ["PATIENT_ID", "AGE"]).rows == [["TCGA-2J-AAB1", "65"]]


def test_archives_hold_one_table_and_pickles_are_never_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("study/t.parquet", FRAME.to_parquet())
        archive.writestr("__MACOSX/study/._t.parquet", "")
    assert read_table(tmp_path / "t.zip", ["slide_id"]).rows == ROWS
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("other.csv", "slide_id")
    (tmp_path / "t.pkl.gz").write_bytes(gzip.compress(pickle.dumps(FRAME)))
    for name, message in (("t.zip", "study/t.parquet, other.csv. Unpack"), ("t.pkl.gz", "never opened")):
        with pytest.raises(UsageError, match=message):
            read_table(tmp_path / name, ["slide_id"])


def test_a_workbook_with_an_unknown_extension_gives_no_library_warning(tmp_path):
    FRAME.to_excel(tmp_path / "plain.xlsx", index=False)
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as plain, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as saved:
        for name in plain.namelist():
            saved.writestr(
                name, plain.read(name).replace(b"</worksheet>", b'<extLst><ext uri="x"/></extLst></worksheet>')
            )
    with warnings.catch_warnings(record=True, action="always") as said:
        assert read_table(tmp_path / "t.xlsx", ["slide_id"]).rows == ROWS
    assert said == []


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz", "t.xlsx", "t.xls", "t.parquet", "t.sav", "rows.json"])
@pytest.mark.parametrize(("limit", "value"), [("MOST_ROWS", 2), ("MOST_CELLS", 8)])
def test_limits_hold_in_every_format(tmp_path, monkeypatch, name, limit, value):
    WRITERS.get(name, write_text)(tmp_path / name)
    monkeypatch.setattr(f"wsi_pipeline.stages.common.tables.rows.{limit}", value)
    with pytest.raises(UsageError, match=f"may hold {value} "):
        read_table(tmp_path / name, ["slide_id"])


def test_reading_stops_at_the_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("wsi_pipeline.stages.common.tables.rows.MOST_ROWS", 200)
    (path := tmp_path / "t.csv").write_text("A title\nslide_id\n" + "s\n" * 200)
    assert len(read_table(path, ["slide_id"]).rows) == 200
    path.write_text("slide_id\n" + "s\n" * 400 + '"a quotation that never ends')
    with pytest.raises(UsageError, match="200 rows"):
        read_table(path, ["slide_id"])


def test_small_files_that_unpack_past_the_limit_are_refused(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a" * 10**7, 1) * 1000)
    pd.DataFrame({"slide_id": ["a" * 10**4] * 10_100}).to_parquet(tmp_path / "t.parquet")
    for name in ("t.csv.gz", "t.parquet"):
        with pytest.raises(UsageError, match="100 MB once unpacked"):
            read_table(tmp_path / name, ["slide_id"])


def test_a_wide_table_takes_memory_in_proportion_to_its_size(tmp_path):
    header = ",".join(["slide_id", *(f"gene{number}" for number in range(20_000))])
    (path := tmp_path / "t.csv").write_text("\n".join([header, *(f"s{row}" + ",no" * 20_000 for row in range(10))]))
    read_table(path, ["slide_id"])  # The first read also loads libraries, which are not the table's cost.
    tracemalloc.start()
    table = read_table(path, ["slide_id"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.column("gene19999") == ["no"] * 10
    assert peak < 50 * 200_000  # bytes a cell, which is less than a string of its own takes
