"""From the miniature ladder's model to a chat."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from marin_sft import ChatEncoder, read_conversations

from experiments.cli import main
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.offline.docstring_chats import DocstringChats, write_docstring_chats
from experiments.offline.installed_text import InstalledText, write_installed_text
from experiments.sft.rows import HELD_OUT_FILE, RowsConfig, TokenizerConfig, encode_and_pack, prepare
from experiments.sft.stages import FOR_BUILT_IN_CHATS

SETTINGS = "--seq-len=64", "--batch-size=4", "--epochs=4", "--learning-rate=0.02", "--max-new-tokens=8"


def write_chats(path, numbers):
    rows = [{"instruction": f"Is {number} a number?", "output": "Yes."} for number in numbers]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def tuned(undisturbed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    chats = write_chats(folder / "chats.jsonl", [*range(200), 10**80])
    command = [
        "sft",
        chats,
        "--model",
        undisturbed.outcome["target"]["runs"][0],
        "--store",
        folder / "store",
        *SETTINGS,
    ]
    return folder / "store", command, json.loads(undisturbed.delphi(*command, "--json").stdout)


def test_fine_tuning_teaches_the_reply_and_the_end_of_turn(tuned):
    _, _, outcome = tuned
    assert (outcome["data"]["conversations"] + outcome["data"]["held_out"], outcome["data"]["too_long"]) == (200, 1)
    assert outcome["tuned"]["loss_after"] < outcome["tuned"]["loss_before"] / 10
    assert outcome["turns"]["well_formed"] == outcome["turns"]["prompts"] >= 9


def test_a_second_fine_tuning_builds_nothing(tuned, undisturbed):
    assert json.loads(undisturbed.delphi(*tuned[1], "--json").stdout)["built"] == 0


def test_chat_talks_to_the_latest_model(tuned, undisturbed):
    assert undisturbed.delphi("chat", "--store", tuned[0], input="Is 321 a number?\n").stdout == "Yes.\n"


@pytest.mark.full
@pytest.mark.skipif("TRANSFORMERS_PYTHON" not in os.environ, reason="$TRANSFORMERS_PYTHON is not set")
def test_transformers_chats_with_the_export(tuned):
    script = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": "Is 321 a number?"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1]:]))
"""
    command = [os.environ["TRANSFORMERS_PYTHON"], "-c", script, tuned[2]["model"]]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "Yes.<|eot_id|>\n"


@pytest.fixture
def tokenizer(tmp_path):
    write_byte_tokenizer(ByteTokenizer(str(tmp_path / "bytes")))
    assert prepare(TokenizerConfig(str(tmp_path / "bytes"), str(tmp_path / "chat"))).new_ids == ()
    return str(tmp_path / "chat")


def test_no_copy_of_a_held_out_chat_is_trained_on(tmp_path, tokenizer):
    chats = write_chats(tmp_path / "chats.jsonl", [*range(100)] * 3)
    counts = encode_and_pack(RowsConfig((str(chats),), (), tokenizer, 256, str(tmp_path / "rows")))
    assert (counts.conversations, counts.held_out) == (285, 5)
    assert len(list(read_conversations(tmp_path / "rows" / HELD_OUT_FILE))) == 5


def test_the_built_in_chats_call_a_tool_about_a_real_function(tmp_path, tokenizer):
    write_installed_text(InstalledText("numpy", str(tmp_path)))
    write_docstring_chats(DocstringChats((str(tmp_path),), str(tmp_path)))
    chats = {
        chat.messages[1]["tool_calls"][0]["function"]["arguments"]["name"]: chat
        for chat in read_conversations(tmp_path / "chats.jsonl")
    }
    assert "swapaxes" in chats["swapaxes"].messages[0]["content"]
    assert "Interchange two axes" in chats["swapaxes"].messages[-1]["content"]
    encoder = ChatEncoder(tokenizer)
    assert (
        max(len(encoder.encode(chat.messages, chat.tools).tokens) for chat in chats.values())
        <= FOR_BUILT_IN_CHATS["seq_len"]
    )
    assert "def swapaxes(" in (tmp_path / "code.jsonl").read_text()
    assert "Interchange two axes" not in (tmp_path / "code.jsonl").read_text().partition("def swapaxes(")[2][:500]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sft", "absent.jsonl"], "There is no file at absent.jsonl"),
        (["sft", "--model", "."], "is not a model"),
        (["sft", "foo://chats"], "Protocol not known"),
        (["sft", __file__], "line 1"),
        (["chat"], "has no chat model yet"),
        (["chat", "."], "tokenizer"),
    ],
)
def test_a_mistake_is_one_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, message in result.stderr) == (1, True), result.output
    assert not Path("marin-store").exists()
