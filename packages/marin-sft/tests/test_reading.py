import bz2
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from unittest import mock

import pytest
from chats import WEATHER, assistant, call, texts, user
from hypothesis import given
from hypothesis import strategies as st
from marin_sft import ChatError, Conversation, read_conversations, render
from marin_sft._reading import json_text, records
from marin_sft._reading.streams import zstd

CHAT = [user("Café?"), assistant("Oui.\u2028")]
ROW = json.dumps({"messages": CHAT}, ensure_ascii=False)
SYSTEM = {"role": "system", "content": "Help."}
TOOL_CHAT = [
    SYSTEM,
    user("Rain?"),
    assistant("", tool_calls=[call("weather", {"city": "Oslo"})]),
    {"role": "tool", "content": "wet"},
    assistant("Yes."),
]


def read(data, **options):
    return list(read_conversations(io.BytesIO(data.encode() if isinstance(data, str) else data), **options))


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    "data",
    [
        f"{ROW}\n{ROW}",
        f"\ufeff\r\n{ROW}\r\n \r\n\ufeff{ROW}\r\n",
        f"[{ROW},{ROW}]",
        f"\ufeff[\r\n{ROW},\r\n{ROW}\r\n]\r\n",
        json.dumps({"messages": CHAT}, indent=2) * 2,
        gzip.compress(f"{ROW}\n{ROW}\n".encode(), mtime=0),
    ],
    ids=["lines", "windows-lines", "array", "windows-array", "indented", "gzip"],
)
def test_ways_of_saving_give_the_same_conversations(data):
    assert read(data) == [Conversation(CHAT)] * 2


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TOOL_CHAT, "tools": [WEATHER]},
        {"Messages": json.dumps(TOOL_CHAT), "Tools": json.dumps([WEATHER]), "id": 7},
        {"messages": [{"Role": "Developer", "content": "Help."}, *TOOL_CHAT[1:]], "functions": [json.dumps(WEATHER)]},
        {"messages": TOOL_CHAT, "system": "Help.", "chat_template_kwargs": {"tools": [WEATHER]}},
        {
            "system": "Help.",
            "tools": json.dumps([WEATHER]),
            "conversations": sharegpt(
                ("human", "Rain?"),
                ("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
                ("observation", "wet"),
                ("gpt", "Yes."),
            ),
        },
    ],
)
def test_layouts_of_one_conversation_render_alike(row):
    (conversation,) = read(json.dumps(row))
    assert render(conversation.messages, conversation.tools) == render(TOOL_CHAT, [WEATHER])


def test_alpaca():
    rows = [
        {"instruction": "Add.", "input": "", "output": "2"},
        {"instruction": "Add.", "input": "1 1", "output": "2", "system": "Help.", "history": [["a", "b"]]},
    ]
    assert read(json.dumps(rows)) == [
        Conversation([user("Add."), assistant("2")]),
        Conversation([SYSTEM, user("a"), assistant("b"), user("Add.\n\n1 1"), assistant("2")]),
    ]


@pytest.mark.parametrize(("call_ids", "result_ids", "expected"), [("abc", "cab", "120"), ("aba", "baa", "012")])
def test_results_are_put_in_the_order_of_their_calls_where_ids_tell_it(call_ids, result_ids, expected):
    calls = [call("f", {}) | {"id": id_} for id_ in call_ids]
    results = [{"role": "tool", "tool_call_id": id_, "content": str(place)} for place, id_ in enumerate(result_ids)]
    (conversation,) = read(json.dumps({"messages": [user("x"), assistant("", tool_calls=calls), *results]}))
    assert "".join(message["content"] for message in conversation.messages[2:]) == expected


def test_an_empty_string_of_arguments_is_an_empty_object():
    (conversation,) = read(json.dumps({"messages": [assistant("", tool_calls=[call("now", "")])]}))
    assert '{"name": "now", "arguments": {}}' in render(conversation.messages)


def test_reasoning_and_weights_are_kept():
    row = {"conversations": [{"from": "gpt", "value": "b", "reasoning": "a", "weight": 0}]}
    assert read(json.dumps(row)) == [Conversation([assistant("b", reasoning_content="a", weight=0)])]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ('{"messages": [}', "not valid JSON"),
        ("3", "expected a JSON object"),
        ({"text": "hi"}, r"ShareGPT.*\['text'\]"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "message 1: the role is 'narrator'"),
        ({"messages": [user("x"), SYSTEM]}, "message 2: only the first"),
        ({"messages": [user("x"), assistant(None)]}, 'message 2: there is no "content"'),
        ({"messages": [user("\ud83d")]}, "surrogate"),
        ({"messages": [SYSTEM], "system": "Other."}, "keep one"),
        ({"messages": CHAT, "conversations": sharegpt(("gpt", "x"))}, "keep one"),
        ({"messages": CHAT, "tools": "weather"}, "tools is a string"),
        ({"instruction": "x"}, 'needs an "output"'),
        ({"instruction": "x", "output": "y", "history": ["a"]}, "pair"),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
@pytest.mark.parametrize("layout", ["{}\n\n{}\n", "[{},\n\n{}]"], ids=["lines", "array"])
def test_a_bad_row_is_named_by_file_and_line(tmp_path, layout, row, complaint):
    path = tmp_path / "chats.json"
    path.write_text(layout.format(ROW, row if isinstance(row, str) else json.dumps(row)), encoding="utf-8")
    with pytest.raises(ChatError, match=rf"chats\.json, line 3\b.*{complaint}"):
        list(read_conversations(path))


def test_bad_rows_are_skipped_only_on_request():
    errors = []
    assert read(b"{oops\n\xff\n" + ROW.encode(), on_bad_row=errors.append) == [Conversation(CHAT)]
    assert [str(error).split(":")[0] for error in errors] == ["<file>, line 1", "<file>, line 2"]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "holds no conversations"),
        (b"[]", "holds no conversations"),
        (f"[{ROW}".encode(), "not valid JSON"),
        (f"[{ROW},".encode(), "not valid JSON"),
        (ROW.encode("utf-16"), "not UTF-8"),
        (f"[\n{ROW}]".encode("latin-1", "ignore"), "line 2: this is not UTF-8"),
        (gzip.compress(ROW.encode(), mtime=0)[:-9], "cannot be read"),
    ],
)
def test_a_damaged_file_is_refused(data, complaint):
    with pytest.raises(ChatError, match=complaint):
        read(data)


def test_input_past_the_limit_is_refused(monkeypatch):
    for module in (records, json_text):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 50)
    monkeypatch.setattr(json_text, "_CHUNK_BYTES", 8)
    with pytest.raises(ChatError, match="line 1: the line is longer than the limit"):
        read(ROW)
    with pytest.raises(ChatError, match=r"\(row 1\): the row is longer than the limit"):
        read(f"[{ROW}]")


@given(st.integers(1, 40), st.sampled_from([None, 1]), st.booleans(), st.lists(texts(), min_size=1, max_size=3))
def test_a_document_reads_alike_wherever_its_chunks_end(chunk, indent, escaped, prompts):
    rows = [{"messages": [user(prompt, weight=1.5e-3, name=None)], "train": True} for prompt in prompts]
    data = json.dumps(rows, indent=indent, ensure_ascii=escaped)
    whole = read(data)
    with mock.patch.object(json_text, "_CHUNK_BYTES", chunk):
        assert [(chat, chat.origin) for chat in read(data)] == [(chat, chat.origin) for chat in whole]
        with pytest.raises(
            ChatError, match=f"line {data.count(chr(10)) + 1}: .*column {len(data.split(chr(10))[-1]) + 2}"
        ):
            read(data + " oops")


def test_an_array_on_one_line_is_read_in_constant_memory():
    row = json.dumps({"messages": [user("x" * 100_000)]})
    packed = io.BytesIO(gzip.compress(f"[{','.join([row] * 300)}]".encode(), 1))
    tracemalloc.start()
    count = sum(1 for _ in read_conversations(packed))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 12e6) == (300, True)


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd])
def test_a_compressed_file_is_read_to_its_end_or_refused(codec):
    packed = codec.compress(f"{ROW}\n".encode())
    assert read(packed + packed) == [Conversation(CHAT)] * 2
    for damaged in (packed + packed[:-5], packed + b"damage" + packed):
        with pytest.raises(ChatError, match="cannot be read"):
            read(damaged)


def test_padding_between_xz_streams_ends_nothing():
    assert len(read((lzma.compress(f"{ROW}\n".encode()) + bytes(8)) * 2)) == 2


def test_a_folders_files_are_read_or_named(tmp_path, caplog):
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(ROW.encode()))
    (tmp_path / "b.json.xz").write_bytes(lzma.compress(ROW.encode()))
    for name in ("c.py", "README.md", "dataset_info.json"):
        (tmp_path / name).write_text("{}")
    assert len(list(read_conversations(tmp_path))) == 2
    assert "not reading 'c.py', 'dataset_info.json'." in caplog.text
    (tmp_path / "d.csv.gz").touch()
    with pytest.raises(ChatError, match=r"d\.csv\.gz is not JSONL"):
        list(read_conversations(tmp_path))


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ("train.jsonl test.jsonl Validation-01.json latest.jsonl", ".", "latest.jsonl train.jsonl"),
        ("train/0.jsonl dev/0.jsonl", ".", "train/0.jsonl"),
        ("train_sft.jsonl test_sft.jsonl", "*.jsonl", "train_sft.jsonl"),
        ("train.jsonl test.jsonl", "test.jsonl", "test.jsonl"),
        ("train.jsonl test-0.jsonl test-1.jsonl", "test-*", "test-0.jsonl test-1.jsonl"),
        ("val/validation-0.jsonl", "val", "val/validation-0.jsonl"),
        ("chats.jsonl unit_test_chats.jsonl", ".", None),
        ("train/a.jsonl train/unit_test_chats.jsonl", ".", None),
        ("data/test.jsonl", "data", None),
    ],
)
def test_a_held_out_split_is_read_only_when_asked_for(tmp_path, files, given, expected):
    for name in files.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(ROW, encoding="utf-8")
    chats = read_conversations(tmp_path / given)
    if expected is None:
        with pytest.raises(ChatError, match="may be a held-out split"):
            list(chats)
    else:
        assert [chat.origin for chat in chats] == [f"{tmp_path / name}, line 1" for name in expected.split()]


def test_a_folder_with_brackets_is_not_a_pattern(tmp_path):
    for name in ("exp1/a.jsonl", "exp1/b.jsonl", "exp[1]/a.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(ROW, encoding="utf-8")
    assert ["exp[1]" in chat.origin for chat in read_conversations(tmp_path / "exp[1]/*.jsonl")] == [True]
    with pytest.raises(ChatError, match="No file"):
        list(read_conversations(tmp_path / "exp[1]/b.jsonl"))


def test_folders_globs_and_open_files(tmp_path):
    (tmp_path / "[a]").mkdir()
    for name in ["[a]/2.JSONL", "[a]/1.json", "[a]/README.md", "[a]/.hidden.json", "b.jsonl"]:
        (tmp_path / name).write_text(ROW, encoding="utf-8")
    with (tmp_path / "b.jsonl").open("rb") as file:
        found = list(read_conversations([tmp_path / "[a]", f"{tmp_path}/*.jsonl", file]))
        assert not file.closed
    names = ["[a]/1.json", "[a]/2.JSONL", "b.jsonl", "b.jsonl"]
    assert [conversation.origin for conversation in found] == [f"{tmp_path / name}, line 1" for name in names]


def test_sources_that_cannot_be_read(tmp_path):
    for source, complaint in [
        (tmp_path, "holds no JSONL"),
        (tmp_path / "*.jsonl", "No file"),
        ("s3://bucket/chats.jsonl", "pass the open file"),
        (io.StringIO(ROW), '"rb"'),
    ]:
        with pytest.raises(ChatError, match=complaint):
            list(read_conversations(source))


def test_parquet_adds_no_foreign_keys(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    clock = {"type": "function", "function": {"name": "clock", "description": "The time"}}
    rows = [
        {"messages": TOOL_CHAT, "tools": [WEATHER]},
        {"messages": [user("Time?"), assistant("", tool_calls=[call("clock", {"zone": 2})])], "tools": [clock]},
        {"messages": CHAT, "tools": None},
    ]
    parquet.write_table(pyarrow.Table.from_pylist([*rows, {"messages": [SYSTEM] * 2}]), tmp_path / "chats.parquet")
    data = (tmp_path / "chats.parquet").read_bytes()
    errors = []
    assert read(data, on_bad_row=errors.append) == [Conversation(**row) for row in rows]
    assert "row 4: message 2" in str(*errors)
    with pytest.raises(ChatError, match="cannot be read"):
        read(data[:-20])


def test_parquet_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ChatError, match=r"\./packages/marin-sft\[parquet\]"):
        read(b"PAR1")
