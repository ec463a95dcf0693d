"""One file's records, whole, for other uses than a corpus."""

import csv
import gzip
import io
import json

import pytest
from corpora import arrow, write
from hypothesis import given
from hypothesis import strategies as st
from marin_data import DataError, read_records
from marin_data._compression import zstd

ROWS = [{"q": 'a, "b"', "answer": "1"}, {"q": "c\nd", "answer": "2"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
TABLE = 'q,answer\n"a, ""b""",1\n"c\nd",2\n'
SAVED = {
    "a.jsonl": LINES,
    "a.jsonl.gz": gzip.compress(LINES),
    "a.jsonl.zst": zstd.compress(LINES),
    "array.json": json.dumps(ROWS, indent=1).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "a.csv": TABLE.encode(),
    "commas.tsv": TABLE.encode(),
    "titled.csv": f"My quiz,\n\n{TABLE},\n".encode(),
    "bars.csv": b'q|answer\n"a, ""b"""|1\n"c\nd"|2\n',
    "pandas.tsv": b'q\tanswer\n"a, ""b"""\t1\n"c\nd"\t2\n',
    "r.tsv": b'"q"\t"answer"\n"a, ""b"""\t1\n"c\nd"\t2\n',
}


def values(path, content, **settings):
    return [record.value for record in read_records(write(path, content), **settings)]


@pytest.mark.parametrize("fields", [(), ["q"]])
@pytest.mark.parametrize("name", SAVED)
def test_records_are_the_same_however_they_were_saved(tmp_path, name, fields):
    assert values(tmp_path / name, SAVED[name], fields=fields) == ROWS


def test_columnar_rows_have_every_column(tmp_path):
    table = pytest.importorskip("pyarrow").Table.from_pylist(ROWS)
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    records = list(read_records(tmp_path / "a.parquet", fields=["q"]))
    assert ([record.value for record in records], records[1].place) == (ROWS, f"{tmp_path}/a.parquet, row 2")
    assert [row["text"] for row in values(tmp_path / "a.arrow", arrow(["x", "y"]))] == ["x", "y"]


def test_a_record_keeps_its_line_and_its_long_integers(tmp_path):
    path = write(tmp_path / "a", b'\n{"id": 1180591620717411303425}\nnull\n')
    assert [record[:3] for record in read_records(path, "jsonl")] == [
        ({"id": 2**70 + 1}, str(path), 2),
        (None, str(path), 3),
    ]


def test_a_table_without_a_header_gives_lists(tmp_path):
    content = b'"1, 2, 3, 4";a;b\n\nwhy, then?;c;d\n'
    assert values(tmp_path / "a.csv", content, header=False) == [["1, 2, 3, 4", "a", "b"], ["why, then?", "c", "d"]]


@pytest.mark.parametrize(
    "rows",
    [
        [['"Wait at the', "gate"], ["The cat", "sat"], ['It is 12" in', "depth"]],
        [['"Wait at the', "gate"], ['It is 12"', "deep"]],
        [['"Wait at the', 'gate"'], ["The cat", "sat"]],
        [['"Stop, thief"', "he said"]],
        [["plain", "row"]] * 110_000 + [['"Late"', "quotes"]],
    ],
    ids=range(5),
)
def test_a_tsv_keeps_quotation_marks_that_no_cell_needs(tmp_path, rows):
    content = "".join(f"{a}\t{b}\n" for a, b in [["a", "b"], *rows]).encode()
    assert values(tmp_path / "a.tsv", content) == [{"a": a, "b": b} for a, b in rows]


@given(st.lists(st.text('ab ,"\t\n', min_size=1), min_size=1, max_size=5))
def test_a_tsv_that_a_csv_writer_wrote_comes_back(tmp_path_factory, texts):
    rows, stream = [[str(number), text] for number, text in enumerate(texts)], io.StringIO()
    csv.writer(stream, delimiter="\t").writerows([["id", "text"], *rows, ["last", 'a "quote"']])
    assert values(tmp_path_factory.mktemp("tsv") / "a.tsv", stream.getvalue().encode(), header=False)[1:-1] == rows


@given(st.lists(st.tuples(*[st.text('ab ,;"\t\n|')] * 2), min_size=1, max_size=5), st.sampled_from(",;|"))
def test_a_csv_comes_back_whatever_its_cells_hold(tmp_path_factory, cells, delimiter):
    rows, stream = [{"id": str(number), "a": a, "b": b} for number, (a, b) in enumerate(cells)], io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([["id", "a", "b"], *(row.values() for row in rows)])
    assert values(tmp_path_factory.mktemp("csv") / "a.csv", stream.getvalue().encode()) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": 2}\n{"a"\n', "a.jsonl, line 3: this is not"),
        ("a.csv", b"a,b\n1,2\n3,4\n1,2,3\n", "a.csv, line 4: this row has 3 cells"),
        ("a.csv", b"a,a\n1,2\n", '2 columns named "a"'),
    ],
)
def test_a_fault_names_its_place(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        values(tmp_path / name, content)


def test_a_missing_file_is_refused_at_the_call(tmp_path):
    with pytest.raises(DataError, match="There is no file at"):
        read_records(tmp_path / "a.jsonl")
