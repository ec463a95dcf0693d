"""From the miniature ladder's model to a chat."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from marin_sft import ChatEncoder, read_conversations
from marin_steps import InProcess

from experiments.cli import main
from experiments.errors import LadderError
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.offline.docstring_chats import DocstringChats, write_docstring_chats
from experiments.offline.installed_text import InstalledText, write_installed_text
from experiments.runs import Lab
from experiments.runs.saved_model import adopt_by_content, find_model
from experiments.sft.rows import HELD_OUT_FILE, RowCounts, RowsConfig, TokenizerConfig, encode_and_pack, prepare
from experiments.sft.settings import Settings, choose
from experiments.sft.study import FineTuning

SETTINGS = "--seq-len=64", "--batch-size=4", "--epochs=4", "--learning-rate=0.02", "--max-new-tokens=8"


def write_chats(path, numbers, reply="Yes."):
    rows = [{"instruction": f"Is {number} a number?", "output": reply} for number in numbers]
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
    assert outcome["warnings"] == [
        "1 of 201 chats are longer than a row of 64 tokens, and are left out. --seq-len 133 keeps them all."
    ]


def test_the_chat_model_has_a_card(tuned):
    assert "| Start | Another model's weights |" in Path(tuned[2]["model"], "README.md").read_text()


def test_a_second_fine_tuning_builds_nothing(tuned, undisturbed):
    assert json.loads(undisturbed.delphi(*tuned[1], "--json").stdout)["built"] == 0


def test_chat_talks_to_the_latest_model_of_a_store_but_not_for_another_ladder(tuned, undisturbed):
    assert CliRunner().invoke(main, ["chat", "--store", tuned[0]], input="Is 321 a number?\n").stdout == "Yes.\n"
    other = CliRunner().invoke(main, ["chat", str(undisturbed.file), "--store", tuned[0]])
    assert "None of the ladder's runs has been fine-tuned" in other.stderr


def test_chat_says_how_to_teach_a_base_model(undisturbed):
    result = CliRunner().invoke(main, ["chat", undisturbed.outcome["target"]["runs"][0]])
    assert "delphi sft CHATS --model" in result.stderr


@pytest.mark.parametrize("content", ["", "[]", '{"model": 1, "tools": null}'])
def test_a_damaged_note_of_the_latest_model_is_named(tmp_path, content):
    (tmp_path / "sft").mkdir()
    (tmp_path / "sft/latest.json").write_text(content)
    assert "sft/latest.json is damaged" in CliRunner().invoke(main, ["chat", "--store", str(tmp_path)]).stderr


def fine_tune(undisturbed, folder, reply, learning_rate):
    chats = adopt_by_content("chats/own", str(write_chats(folder / "chats.jsonl", range(100), reply)))
    base, lab = find_model(undisturbed.outcome["target"]["runs"][0]), Lab(str(folder / "store"), backend=InProcess())
    given = {"seq_len": 64, "epochs": 4, "learning_rate": learning_rate}
    return lab.follow(FineTuning(lab, base, [chats], [], given, max_new_tokens=8).rounds())


@pytest.mark.full
def test_empty_replies_are_counted_apart(undisturbed, tmp_path):
    turns = fine_tune(undisturbed, tmp_path, "", 0.02).turns
    assert (turns.prompts, turns.well_formed, turns.empty) == (5, 0, 5)


@pytest.mark.full
def test_a_fine_tuning_that_diverged_is_not_exported(undisturbed, tmp_path):
    with pytest.raises(LadderError, match=r"diverged.*--learning-rate well below 1000"):
        fine_tune(undisturbed, tmp_path, "Yes.", 1000)
    assert not (tmp_path / "store/sft/model").exists()


def test_a_models_size_is_its_parameters_whatever_checkpoints_it_keeps(undisturbed, tmp_path):
    copy = shutil.copytree(undisturbed.outcome["target"]["runs"][0], tmp_path / "run")
    shutil.copytree(next(copy.glob("checkpoints/final-*")), copy / "checkpoints/step-00000001")
    assert find_model(str(copy)).info.parameter_count == undisturbed.outcome["target"]["params"]


@pytest.mark.parametrize(("params", "batch", "rate"), [(2e6, 4, 4e-3), (2e7, 8, 5e-4), (135e6, 8, 1e-4)])
def test_the_defaults_follow_the_parameters(params, batch, rate):
    assert choose({}, params, None, packing(100, 10**7)) == Settings(2048, batch, 1, rate)


def packing(length, tokens):
    """What packing would count of chats that all have one length."""
    chats = tokens // length

    def count(seq_len):
        fitting = chats if length <= seq_len else 1
        return RowCounts(fitting, 0, chats - fitting, 0, -(-fitting * length // seq_len), 0, longest=length)

    return count


def test_a_small_set_gets_short_rows_and_more_epochs_unless_those_are_given():
    assert choose({}, 1e5, None, packing(100, 38_400)) == Settings(128, 4, 3, 4e-3)
    assert choose({"epochs": 1}, 1e5, None, packing(100, 38_400)) == Settings(2048, 4, 1, 4e-3)


def test_rows_grow_to_the_chats_that_the_model_can_read_and_longer_chats_are_refused():
    assert choose({}, 1e8, 8192, packing(3000, 10**7)).seq_len == 4096
    with pytest.raises(LadderError, match=r"longer than 2,048 tokens.*--seq-len 3000 trains on them all"):
        choose({}, 1e8, 1024, packing(3000, 10**7))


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


def test_chats_that_are_too_long_are_all_counted(tmp_path, tokenizer):
    chats = (str(write_chats(tmp_path / "chats.jsonl", [*range(5), *range(10**80, 10**80 + 95)])),)
    counts = encode_and_pack(RowsConfig(chats, (), tokenizer, 64, str(tmp_path / "rows")))
    assert (counts.conversations, counts.held_out, counts.too_long) == (4, 1, 95)
    with pytest.raises(LadderError, match=r"All 100 chats are longer .* the longest --seq-len 133"):
        encode_and_pack(RowsConfig(chats, (), tokenizer, 16, str(tmp_path / "short")))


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
    assert max(len(encoder.encode(chat.messages, chat.tools).tokens) for chat in chats.values()) <= 640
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
        (["chat", "."], "is not a model"),
    ],
)
def test_a_mistake_is_one_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, message in result.stderr) == (1, True), result.output
    assert not Path("marin-store").exists()
