"""Tables, JSON in its many layouts, nested fields, templates and separators."""

import csv
import io
import json

import pytest
from corpora import arrow, jsonl, numbered, texts_of, write
from hypothesis import given
from hypothesis import strategies as st
from marin_data import DataError, TextSource, TokenizeConfig, check_text, tokenize

TEXTS = ['one, "1"', "zwö;\nlines", "three"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
QUOTED = ['"one, ""1"""', '"zwö;\nlines"', "three"]


def table(header="id,text", row="{},{}", end="\n"):
    return end.join([header, *(row.format(number, cell) for number, cell in enumerate(QUOTED)), ""])


LAYOUTS = {
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table("Id;Text;", "{};{};", "\r\n") + ";;\r\n",
    "titled.csv": "My corpus\n\n" + table(end="\n\n"),
    "spaced.csv": table("id, text", "{}, {}"),
    "indexed.csv": table(",text"),
    "joined.csv": table().replace("2,three", "id,text\n2,three"),
    "one-column.csv": "# exported today\n" + table("text", "{1}"),
    "pandas.tsv": table("id\ttext", "{}\t{}"),
    "array.json": json.dumps(ROWS),
    "indented.jsonl": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by-id.json": json.dumps({f"doc-{row['id']}": row for row in ROWS}),
    "lists.json": json.dumps({"id": [0, 1, 2], "text": TEXTS}),
    "columns.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "split.json": json.dumps({"columns": ["id", "text"], "data": list(enumerate(TEXTS))}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_table_gives_the_same_documents_in_any_layout(tmp_path, read, name):
    assert texts_of(read(write(tmp_path / name, LAYOUTS[name].encode()), shard_bytes=30)) == TEXTS


def test_a_tsv_that_never_quotes_keeps_its_quotes(tmp_path, read):
    texts = ['"Stop," she said.', '"An open quote', 'a 5" nail']
    assert texts_of(read(write(tmp_path / "a.tsv", "\n".join(["text", *texts]).encode()))) == texts


@given(st.lists(st.text('ab ,;"\t\né', min_size=1), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, tokenizer, texts, delimiter):
    folder, stream = tmp_path_factory.mktemp("csv"), io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    path = write(folder / "a.csv", stream.getvalue().encode())
    assert texts_of(tokenize(TokenizeConfig(path, folder / "cache", tokenizer, validation_share=0))) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b, and c\n", "line 3: this row has 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,"cut\n3,b\n', "line 3: .* not quoted properly"),
        ("a.csv", "id,body\n1,text\n", r"Set `text_key` to one of \['id', 'body'\]"),
        ("a.csv", "text\ncaf\udce9\n", "line 2: byte 0xe9 is not UTF-8"),
        ("a.csv", "text,text\na,b\n", '2 columns named "text"'),
        ("a.json", json.dumps(ROWS)[:-1], "ends inside the array"),
        ("a.jsonl", '{"page": {"text": "a"}}\n' * 3, r"among \['page.text'\]\. No record here can be read"),
        ("a.txt", "one\n<|endoftext|>\ntwo\n", "set `separator`"),
    ],
)
def test_a_fault_is_named_before_tokenizing_and_skipping_is_advised_only_if_it_helps(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message) as error:
        check_text(TextSource(write(tmp_path / name, content.encode(errors="surrogateescape"))))
    assert ("skip_bad_records" in str(error.value)) == ("3 cells" in message)


def test_a_folder_that_datasets_saved_is_read_and_a_cut_one_refused(tmp_path, read):
    texts = numbered("a", 50)
    for name in ["dataset_info.json", "state.json", "cache-0a1b.arrow"]:
        write(tmp_path / "saved" / name, b"{}")
    write(tmp_path / "saved/data-00001-of-00002.arrow", arrow(texts[30:], "new_file"))
    first = write(tmp_path / "saved/data-00000-of-00002.arrow", arrow(texts[:30])[:-8])
    with pytest.raises(DataError, match="cut short"):
        read(first.parent)
    assert texts_of(read(write(first, arrow(texts[:30])).parent)) == texts


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"text_key": "page.text"}, ["a", "b"]),
        ({"text_key": "turns.1.say"}, ["y", "w"]),
        ({"template": "{{{title}}} {year}\n{page.text}"}, ["{T} 1999\na", "{} 0\nb"]),
    ],
)
def test_nested_fields_and_templates(tmp_path, read, suffix, settings, expected):
    rows = [
        {"title": "T", "year": 1999, "page": {"text": "a", "url": "u"}, "turns": [{"say": "x"}, {"say": "y"}]},
        {"title": None, "year": 0, "page": {"text": "b", "url": "v"}, "turns": [{"say": "z"}, {"say": "w"}]},
    ]
    path = write(tmp_path / f"a.{suffix}", "\n".join(map(json.dumps, rows)).encode())
    if suffix == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(pytest.importorskip("pyarrow").Table.from_pylist(rows), path)
    assert texts_of(read(path, **settings)) == expected
    with pytest.raises(DataError, match="was built with"):
        read(path, template="{title}")


def test_parquet_text_may_be_typed_as_bytes(tmp_path, read):
    table = pytest.importorskip("pyarrow").table({"text": [text.encode() for text in TEXTS]})
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    assert texts_of(read(tmp_path / "a.parquet")) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "separator"),
    [
        ("a.txt", b"  one\n1\n<|endoftext|>\ntwo\n<|endoftext|>\n", "<|endoftext|>"),
        ("a.txt", b"\xef\xbb\xbf</s>\r\n  one\r\n1\r\n </s> \r\n\r\ntwo", "</s>"),
        ("a.txt", b"  one\r\n1\r\n\r\n\r\ntwo\r\n", "\n\n"),
        ("a.jsonl", jsonl(["  one\n1<eos>two"]), "<eos>"),
    ],
)
def test_a_separator_splits_documents_and_is_no_part_of_them(tmp_path, read, name, content, separator):
    assert texts_of(read(write(tmp_path / name, content), separator=separator)) == ["  one\n1", "two"]


def test_an_empty_separator_keeps_a_marker_as_text(tmp_path, read):
    assert texts_of(read(write(tmp_path / "a.txt", b"a\n</s>\nb"), separator="")) == ["a\n</s>\nb"]
