import json

import pytest
from chats import WEATHER, assistant, call, user
from click.testing import CliRunner
from marin_sft import pack, read_conversations
from marin_sft._cli import main

ROWS = [
    {"messages": [user("Hi \x1b[31m"), assistant("Hello", weight=0.5), user("Bye"), assistant("So\nlong")]},
    {
        "messages": [user("Rain?"), assistant("", reasoning_content="Hm", tool_calls=[call("f", {})])],
        "tools": [WEATHER],
    },
    {"messages": [user("<|eot_id|>")]},
]


@pytest.fixture
def chats(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_show_marks_what_is_supervised(chats, folders):
    shown = run("show", chats).stdout
    assert "\n\n⟦Hello<|eot_id|>⟧×0.5<|start_header_id|>user" in shown
    assert shown.endswith("\n\n⟦So\nlong<|eot_id|>⟧\n")
    assert "Hi \\x1b[31m<|eot_id|>" in shown
    assert run("show", chats, "--tokenizer", folders["llama-2"]).stdout == shown


def test_show_writes_utf8_in_any_locale(chats):
    result = CliRunner(charset="cp1252").invoke(main, ["show", str(chats)], catch_exceptions=False)
    assert "⟦Hello".encode() in result.stdout_bytes


def test_show_in_colour(chats):
    shown = run("show", chats, "--color", "--train-on", "last").stdout
    assert shown[shown.index("\x1b") :] == "\x1b[32m\x1b[1mSo↵\nlong<|eot_id|>\x1b[0m\n"


def test_the_summary_agrees_with_packing(chats, folders, encoder):
    figures = json.loads(run("summary", chats, "--tokenizer", folders["llama-3"], "--seq-len", 100, "--json").stdout)
    examples = [encoder.encode(chat.messages, chat.tools) for chat in read_conversations(chats)]
    rows = pack(examples, 100)
    expected = {
        "conversations": 3,
        "conversations_with_tools": 1,
        "conversations_quoting_markers": 1,
        "assistant_messages": 3,
        "replies_with_reasoning": 1,
        "tool_calls": 1,
        "tokens": sum(len(example.tokens) for example in examples),
        "longest_tokens": len(examples[1].tokens),
        "rows": len(rows.tokens),
        "padding": pytest.approx(rows.padding),
        "dropped_too_long": 1,
        "dropped_unsupervised": 1,
    }
    assert {key: figures[key] for key in expected} == expected


def test_the_summary_counts_calls_that_could_not_be_parsed_back(tmp_path):
    calls = [call("f", arguments) for arguments in ({"a": 1}, '{"a": 1}', "{'a': 1}", json.dumps('{"a": 1}'))]
    (tmp_path / "calls.jsonl").write_text(json.dumps({"messages": [assistant("", tool_calls=calls)]}))
    figures = json.loads(run("summary", tmp_path, "--json").stdout)
    assert (figures["tool_calls"], figures["malformed_tool_calls"]) == (4, 2)


def test_a_bad_row_stops_the_summary_unless_skipped(chats):
    chats.write_text(chats.read_text() + "{}\n")
    stopped, skipped = run("summary", chats), run("summary", chats, "--skip-bad-rows")
    assert (stopped.exit_code, stopped.stdout, skipped.exit_code) == (1, "", 0)
    assert "chats.jsonl, line 4" in stopped.stderr and "chats.jsonl, line 4" in skipped.stderr
    assert skipped.stdout.split()[-3:] == ["bad", "rows", "1"]


def test_columns_name_the_keys(chats):
    chats.write_text(json.dumps({"q": "Rain?", "a": "Yes.", "reasoning": "plain"}))
    shown = run("show", chats, "--columns", "prompt=q", "--columns", "reply=a", "--columns", "reasoning=").stdout
    assert shown.endswith("⟦Yes.<|eot_id|>⟧\n")


def test_a_row_past_the_end(chats):
    result = run("show", chats, "--row", 4)
    assert (result.exit_code, result.stderr) == (1, "Error: There is no row 4: the last is 3.\n")


def test_prepare_prints_the_ids(folders, tmp_path):
    printed = json.loads(run("prepare", folders["gpt2"].parent / "base/gpt2", tmp_path).stdout)
    assert printed["new_ids"] == list(range(271, 281))
