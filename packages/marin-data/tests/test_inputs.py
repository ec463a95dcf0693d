"""Files as people really save them."""

import bz2
import gzip
import json
import lzma
import re
import sys

import pytest
from corpora import jsonl, numbered, texts_of, write
from hypothesis import example, given, settings
from hypothesis import strategies as st
from marin_data import DataError, TextSource, TokenizeConfig, TokenizedCache, check_text, tokenize
from marin_data._compression import zstd
from marin_data._text import records

TEXTS = ["first", "zweite Zeile ü\u2028と", "two\r\nlines\n", " "]
CLEAN = jsonl(TEXTS)
BOM = b"\xef\xbb\xbf"


SAVED = {
    "bom.jsonl": BOM + CLEAN,
    "concatenated.jsonl": BOM + jsonl(TEXTS[:2]) + BOM + jsonl(TEXTS[2:]),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n \t\r\n" + CLEAN.replace(b"\n", b"\n\n"),
    "unterminated.json": CLEAN.rstrip(),
    "escaped.ndjson": "".join(json.dumps({"id": 2**70, "text": t, "p": float("nan")}) + "\n" for t in TEXTS).encode(),
    "données 日本 [1]*::x.JSONL": CLEAN,
    "members.jsonl.gz": gzip.compress(CLEAN[:20]) + gzip.compress(CLEAN[20:]),
    "frames.jsonl.zst": zstd.compress(CLEAN[:20]) + zstd.compress(CLEAN[20:]),
    "a.json.zstd": zstd.compress(BOM + CLEAN),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "padded.jsonl.xz": lzma.compress(CLEAN[:20]) + bytes(8) + lzma.compress(CLEAN[20:]) + bytes(4),
    "a.jsonl.XZ": lzma.compress(CLEAN),
    "gzip.jsonl": gzip.compress(CLEAN),
    "zstd.jsonl": zstd.compress(CLEAN),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_documents_however_it_was_saved(tmp_path, read, name):
    assert texts_of(read(write(tmp_path / name, SAVED[name]), shard_bytes=60)) == TEXTS


@pytest.mark.parametrize("content", [b"one\n\ntwo\n", BOM + b"one\r\n\r\ntwo\r\n"])
@pytest.mark.parametrize(("format", "expected"), [(None, ["one\n\ntwo\n"]), ("lines", ["one", "two"])])
def test_plain_text_is_a_document_a_file_or_a_line(tmp_path, read, content, format, expected):
    assert texts_of(read(write(tmp_path / "a.txt", content), format=format)) == expected


def test_a_list_of_urls_is_read_as_lines_only_if_asked(tmp_path, read):
    path = write(tmp_path / "a.txt", b"https://example.org/0\nhttps://example.org/1\n")
    with pytest.raises(DataError, match="a list of URLs"):
        read(path, format="lines")
    assert read(path, format="lines", separator="").num_documents() == 2


def test_lines_that_end_in_cr_alone_are_not_taken_for_one_line(tmp_path, read):
    with pytest.raises(DataError, match="line 1: the lines end in CR alone"):
        read(write(tmp_path / "a.txt", b"one\rtwo\r"), format="lines")


@settings(max_examples=25)
@given(st.lists(st.text(max_size=30), min_size=1, max_size=8).filter(any), st.integers(20, 300), st.booleans())
@example(["a", "b", "c"], 13, False)  # Each line is 14 bytes, so these cut before, at and after its end.
@example(["a", "b", "c"], 14, False)
@example(["a", "b", "c"], 15, False)
def test_any_text_comes_back_with_its_line_wherever_shards_cut(tmp_path_factory, tokenizer, texts, size, is_crlf):
    folder = tmp_path_factory.mktemp("cut")
    path = write(folder / "a.jsonl", jsonl(texts).replace(b"\n", b"\r\n" if is_crlf else b"\n"))
    cache = tokenize(TokenizeConfig(path, folder / "cache", tokenizer, validation_share=0, shard_bytes=size))
    assert texts_of(cache) == [text for text in texts if text]
    assert cache.skipped["empty"] == texts.count("")
    origins = [cache.origin(number) for number in range(cache.num_documents())]
    assert origins == [("a.jsonl", line) for line, text in enumerate(texts, 1) if text]


BAD_LINES = {
    b'{"text": "cut': "not one JSON object",
    b'{"text": "a"}{"text": "b"}': "not one JSON object",
    b'{"Text": "a"}': "there is no \"text\", the text_key, among ['Text']",
    b'{"text": null}': "is null",
    b'{"text": ["a"]}': "of type list",
    b'["a"]': "JSON list",
    b'{"text": "a\\ud83d"}': "lone surrogate",
    b'{"text": "caf\xe9"}': "0xe9 is not UTF-8",
    b"[" * 3000: "not one JSON object",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_record_is_named_or_else_skipped_and_counted(tmp_path, read, line):
    texts = numbered("a", 40)
    path = write(tmp_path / "a.jsonl", jsonl(texts[:30]) + b"\n" + line + b"\n" + jsonl(texts[30:]))
    with pytest.raises(DataError, match=rf"a\.jsonl, line 32: .*{re.escape(BAD_LINES[line])}"):
        read(path, shard_bytes=700)
    cache = read(path, shard_bytes=700, skip_bad_records=True)
    assert (texts_of(cache), cache.skipped["bad"]) == (texts, 1)


LONG = jsonl(numbered("a", 500))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 500000000\n" % (b"0" * 64)
UNREADABLE = {
    "cut.jsonl.gz": (gzip.compress(LONG)[:-30], "cut short"),
    "empty.jsonl.gz": (b"", "cut short"),
    "plain.jsonl.gz": (LONG, "damaged"),
    "cut.jsonl.zst": (zstd.compress(LONG)[:-30], "cut short"),
    "cut.jsonl.bz2": (bz2.compress(LONG)[:-30], "cut short"),
    "cut.jsonl.xz": (lzma.compress(LONG)[:-30], "cut short"),
    "later.jsonl.zst": (zstd.compress(LONG) + b"?" + zstd.compress(LONG)[1:], "damaged"),
    "later.jsonl.gz": (gzip.compress(LONG) + b"?" + gzip.compress(LONG)[1:], "damaged"),
    "later.jsonl.bz2": (bz2.compress(LONG) + b"?" + bz2.compress(LONG)[1:], "Cannot read"),
    "later.jsonl.xz": (lzma.compress(LONG) + b"?" + lzma.compress(LONG)[1:], "damaged"),
    "utf16.txt": ("text".encode("utf-16"), "There is no document"),
    "utf16-unmarked.txt": ("text".encode("utf-16-le"), "There is no document"),
    "empty.jsonl": (b"", "There is no document"),
    "pointer.txt": (POINTER, "Git LFS pointer"),
    "pointer.jsonl.gz": (POINTER, "Git LFS pointer"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
    "urls.txt": (b"https://example.org/0.gz\nhttps://example.org/1.gz\n", "a list of URLs"),
    "table.xlsx": (b"text\na\n", "does not say what it holds"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_never_gives_a_cache_even_when_skipping(tmp_path, read, name):
    content, message = UNREADABLE[name]
    with pytest.raises(DataError, match=message) as error:
        read(write(tmp_path / name, content), skip_bad_records=True)
    assert name in str(error.value)
    with pytest.raises(DataError, match=r"unfinished|no token cache"):
        TokenizedCache(tmp_path / "cache")


def test_a_folder_gives_its_files_by_name_without_the_clutter(tmp_path, read):
    for name in ["b.jsonl", "a/z.jsonl", "README.md", ".git/x.json", "._b.jsonl", "_SUCCESS", "__MACOSX/b.jsonl"]:
        write(tmp_path / "in" / name, [name])
    (tmp_path / "in/c.jsonl").symlink_to(write(tmp_path / "blob", ["linked file"]))
    (tmp_path / "in/d").symlink_to(write(tmp_path / "far/x.jsonl", ["linked folder"]).parent)
    cache = read(tmp_path / "in", tmp_path / "in/b.jsonl")
    assert texts_of(cache) == ["a/z.jsonl", "b.jsonl", "linked file", "linked folder"]
    assert cache.origin(3) == ("d/x.jsonl", 1)


@pytest.mark.parametrize("pattern", ["", "**/*", "**/*.jsonl"])
def test_what_spark_leaves_is_passed_over_and_named(tmp_path, read, caplog, pattern):
    for name in ["part-0.jsonl", "_temporary/0/part-0.jsonl", "_started_12", "_committed_12", ".part-0.jsonl.crc"]:
        write(tmp_path / "out[1]" / name, [name])
    caplog.set_level("INFO")
    assert texts_of(read(tmp_path / "out[1]" / pattern)) == ["part-0.jsonl"]
    assert "_temporary" in caplog.text


def test_text_beside_records_is_named_before_tokenizing(tmp_path):
    for name in ["a.jsonl", "notes.txt"]:
        write(tmp_path / name, [name])
    assert re.search("notes.txt.* is read as one document", *check_text(TextSource(tmp_path)).warnings)


def test_a_file_beside_its_copy_is_refused_and_a_namesake_is_not(tmp_path):
    write(tmp_path / "a.jsonl", TEXTS)
    write(tmp_path / "a.json", TEXTS[1:])
    assert len(check_text(TextSource(tmp_path)).train) == 2
    write(tmp_path / "a.jsonl.gz", gzip.compress(CLEAN))
    with pytest.raises(DataError, match=r"a\.jsonl and .*a\.jsonl\.gz begin with the same documents"):
        check_text(TextSource(tmp_path))


@pytest.mark.parametrize(
    ("kept", "left_out", "paths"),
    [
        ("train.jsonl", "test.jsonl Valid.jsonl", [""]),
        ("corpus.jsonl latest.jsonl", "test_set.jsonl dev/a.jsonl", [""]),
        ("c4-train.0-of-1.json", "c4-validation.0-of-1.json", ["*.json"]),
        ("train/dev-notes.txt", "test/train.txt", ["**/*.txt"]),
        ("train_test/a.jsonl", "train_test/test.jsonl", [""]),
        ("dev-guide.md wiki.txt", "wiki.test.txt val-00000-of-00002-0a1b.txt", [""]),
        ("test.jsonl train.jsonl", "dev.jsonl", ["", "test.jsonl"]),
        ("a/test-0.jsonl", "", ["*/test*"]),
        ("test/a.jsonl test/test.jsonl", "", ["test/a.jsonl", "test/t*"]),
    ],
)
def test_test_and_validation_files_are_trained_on_only_if_named(tmp_path, kept, left_out, paths):
    for name in f"{kept} {left_out}".split():
        write(tmp_path / "in" / name, [name])
    found = check_text(TextSource([tmp_path / "in" / path for path in paths]))
    assert sorted(found.train) == [f"{tmp_path}/in/{name}" for name in kept.split()]
    assert all(name in "".join(found.warnings) for name in left_out.split())
    assert bool(found.warnings) == bool(left_out)


def test_a_folder_of_test_files_alone_is_refused_except_for_validation(tmp_path):
    folder = write(tmp_path / "in/test.jsonl", TEXTS).parent
    with pytest.raises(DataError, match=r'holds only "test\.jsonl"'):
        check_text(TextSource(folder))
    assert len(check_text(TextSource([], validation_paths=folder)).validation) == 1


def test_dots_after_a_link_lead_where_the_system_says(tmp_path, read):
    write(tmp_path / "a.jsonl", ["near"])
    (tmp_path / "link").symlink_to(write(tmp_path / "far/below/x", b"").parent)
    write(tmp_path / "far/a.jsonl", ["far"])
    assert texts_of(read(f"{tmp_path}/link/../a.jsonl")) == ["far"]


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "**/*.jsonl", "[ab]", "?/x.json?"])
def test_a_glob_looks_into_linked_folders_once(tmp_path, read, pattern):
    for name in ["in/a/x.jsonl", "in/a/.x.jsonl", "far/x.jsonl"]:
        write(tmp_path / name, [name])
    (tmp_path / "in/b").symlink_to(tmp_path / "far")
    (tmp_path / "in/latest").symlink_to("a")
    assert texts_of(read(tmp_path / "in" / pattern)) == ["in/a/x.jsonl", "far/x.jsonl"]


@pytest.mark.parametrize("pattern", ["*.jsonl.gz", "missing.jsonl", "missing/"])
def test_one_path_that_matches_nothing_is_an_error(tmp_path, read, pattern):
    with pytest.raises(DataError, match="No input file matches"):
        read(write(tmp_path / "a.jsonl", TEXTS), tmp_path / pattern)
    assert not (tmp_path / "cache").exists()


def test_a_cache_inside_its_input_folder_is_not_input(tmp_path, read):
    write(tmp_path / "a.jsonl", TEXTS)
    assert texts_of(read(tmp_path)) == texts_of(read(tmp_path)) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.txt.gz"])
def test_a_document_over_the_limit_is_refused(tmp_path, read, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_DOCUMENT_BYTES", 2**20)
    content = jsonl(["x" * 2**20])
    with pytest.raises(DataError, match="over the limit of 1 MiB"):
        read(write(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content))


def write_parquet(path, **columns):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table(columns), path, row_group_size=10)
    return path


def test_parquet_is_cut_between_row_groups(tmp_path, read):
    texts = numbered("a", 55)
    cache = read(write_parquet(tmp_path / "a.parquet", id=range(55), body=texts), text_key="body", shard_bytes=900)
    assert len(list((tmp_path / "cache/shards").iterdir())) > 1
    assert (texts_of(cache), cache.origin(54)) == (texts, ("a.parquet", 55))


def test_faults_in_parquet_are_named(tmp_path, read):
    path = write_parquet(tmp_path / "a.parquet", body=[*numbered("a", 41), None])
    with pytest.raises(DataError, match=r"no column \"text\".*\['body'\]"):
        read(path)
    with pytest.raises(DataError, match=r'a\.parquet, row 42: "body" is null'):
        read(path, text_key="body", shard_bytes=500)
    with pytest.raises(DataError, match="as Parquet"):
        read(write(path, path.read_bytes()[:-9]))


def test_a_missing_extra_is_named(tmp_path, read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match=r"\./packages/marin-data\[parquet\]"):
        read(write(tmp_path / "a.parquet", b"PAR1"))
