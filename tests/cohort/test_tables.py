import csv
import io

import openpyxl
import pytest

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import plain_text, read_table, write_csv
from wsi_pipeline.stages.common.tables.rows import MOST_MEGABYTES


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, ["slide_id", "x"])

    return read


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("slide_id,x\n007,1.5\nb,20\n", [2, 3]),
        ("\ufeffSlide ID;X\r\n007;1,5\r\nb;20\r\n", [2, 3]),
        ("Cohort A, March; final\n\nslide_id\tx\n\t\n007\t1.5\n\nb\t20", [5, 7]),
        ("#x,about\nslide_id,x\n007,1.5\nslide_id,x\nb,20\nTotal,21.5\n", [3, 5]),
        ('note, slide_id, x\n"two\nlines", 007 , "1,5"\n,b,2e1\n', [2, 4]),
        ("```csv\nslide_id,x\n007,1.5\nb,20\n```", [3, 4]),
        ("slide_id,x\r007,1.5,\rb,20,\r", [2, 3]),
    ],
)
def test_ways_of_saving_one_table(read, text, lines):
    table = read(text)
    assert (table.column("slide_id"), table.numbers("x"), table.lines) == (["007", "b"], [1.5, 20], lines)


@pytest.mark.parametrize(
    ("delimiter", "cells", "numbers"),
    [
        ("\t", ["1.234", "7"], [1.234, 7]),
        ("\t", ["1,234.5", "1,000"], [1234.5, 1000]),
        (";", ["1.234,5", "1.000"], [1234.5, 1000]),
        (";", ["1,234", "0,5"], [1.234, 0.5]),
        (";", ["1,234", "12,500"], [1.234, 12.5]),
        (";", ["1 234", "−2"], [1234, -2]),
        ("\t", ["'--", "[Not Available]", "NA", "", "3"], [None, None, None, None, 3]),
    ],
)
def test_numbers(read, delimiter, cells, numbers):
    assert read(f"slide_id{delimiter}x\n" + "".join(f"a{delimiter}{cell}\n" for cell in cells)).numbers("x") == numbers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('slide_id,x\na,"1,234"\nb,987\n', "line 2: '1,234' may hold a decimal mark or a thousands"),
        ("slide_id;x\na;1.234\nb;987\n", "line 2: '1.234' may hold"),
        ("slide_id;x\na;1,5\nb;2.5\nc;3,5\n", "line 3: '2.5' has another decimal mark"),
        ("slide_id,x\na,>5\nb,inf\n", "column 'x', lines 2, 3: '>5' is not a number"),
        ("slide_id,x\na,1,5\nb,2\n", "line 2: more cells"),
        ("slide_id,x,note\na,1,5,\nb,2,\n", "line 2: more cells"),
        ('slide_id,x\n"a,1\nb,2\n', "line 2.*quotation"),
        ("slide_id,x,x\na,1,2\n", "2 different columns"),
        ("slide_id,y\na,1\n", "no column 'x'.*slide_id, y"),
        ("name,y\na,1\n", "no column called.*name, y"),
        ("\n", "empty"),
    ],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(UsageError, match=rf"t\.csv.*{message}"):
        read(content).numbers("x")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_the_encodings_that_excel_writes(read, encoding):
    assert read("slide_id\tx\r\nMüller–1\t4 µm\r\n".encode(encoding)).rows == [["Müller–1", "4 µm"]]


def test_files_that_are_no_table(read, tmp_path):
    with pytest.raises(UsageError, match="not a readable table"):
        read("slide_id,x", "t.xlsx")
    with pytest.raises(UsageError, match="No such file"):
        read_table(tmp_path / "absent.csv", ["x"])
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MOST_MEGABYTES * 10**6 + 1)
    with pytest.raises(UsageError, match=f"may hold {MOST_MEGABYTES} MB"):
        read_table(tmp_path / "huge.csv", ["x"])


def test_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["Read me"])
    sheet = book.create_sheet("first")
    for row in (["Title"], [], ["slide_id", "x"], [7, 1.234], [8.0, None]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(path)
    table = read_table(path, ["slide_id"])
    assert (table.column("slide_id"), table.numbers("x"), table.lines) == (["007", "8"], [1.234, None], [4, 5])

    book.create_sheet("second").append(["slide_id"])
    book.save(path)
    with pytest.raises(UsageError, match=r"first, second.*t\.xlsx:first"):
        read_table(path, ["slide_id"])
    assert read_table(tmp_path / "t.xlsx:First", ["slide_id"]).rows == table.rows
    assert read_table(tmp_path / "t.xlsx:second", ["slide_id"]).rows == []
    with pytest.raises(UsageError, match="Sheet, first, second"):
        read_table(tmp_path / "t.xlsx:third", ["slide_id"])


def test_written_cells_are_never_formulas_and_read_back():
    texts = ["=1+1", "+a", "-", "@x", "\tx", "\rx", "'=x", "-1.5", "'a", 'a,"b"', "007"]
    written = write_csv([{"=id": text, "p": -1e-9, "none": None} for text in texts])
    header, *rows = csv.reader(io.StringIO(written, newline=""))
    assert header == ["'=id", "p", "none"]
    assert [row[0] for row in rows] == [f"'{text}" for text in texts[:7]] + texts[7:]
    assert [plain_text(row[0]) for row in rows] == texts
    assert rows[0][1:] == ["-1e-09", ""]
