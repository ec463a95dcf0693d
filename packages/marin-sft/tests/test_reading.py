import gzip
import io
import json
import sys

import pytest
from chats import WEATHER, assistant, call, user
from marin_sft import ChatError, Conversation, read_conversations, render
from marin_sft._reading import records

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


def test_input_past_the_limits_is_refused(monkeypatch):
    monkeypatch.setattr(records, "MAX_LINE_BYTES", 50)
    monkeypatch.setattr(records, "MAX_DOCUMENT_BYTES", 150)
    assert read(f"[{ROW}]") == [Conversation(CHAT)]
    with pytest.raises(ChatError, match="line 1: the line is longer than the limit"):
        read(ROW)
    with pytest.raises(ChatError, match="convert it to JSONL"):
        read(f"[{ROW},{ROW}]")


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
