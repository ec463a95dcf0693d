"""Checks against real transformers, which lives in another environment because it needs an older tokenizers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
from chats import WEATHER, assistant, call, conversations, user
from hypothesis import given, settings
from marin_sft import ChatEncoder, prepare_tokenizer, render
from small_tokenizers import STYLES

pytestmark = pytest.mark.full

ORDINARY = [
    {"role": "system", "content": "You answer in one line."},
    user("Will it rain in Tromsø?"),
    assistant(None, tool_calls=[call("weather", {"city": "Tromsø"})]),
    {"role": "tool", "content": '{"rain_mm": 12}'},
    assistant("Yes: 12 mm. ☔", reasoning_content="That is a lot."),
    user("\nThanks!"),
    assistant(" You're welcome. "),
]


@pytest.fixture(params=["TRANSFORMERS_PYTHON", "TRANSFORMERS4_PYTHON"])
def python(request):
    return os.environ.get(request.param) or pytest.skip(f"${request.param} is not set")


@pytest.fixture(scope="module")
def chats():
    drawn = [(ORDINARY, [WEATHER])]

    @settings(max_examples=30)
    @given(conversations())
    def draw(conversation):
        drawn.append(conversation)

    draw()
    return drawn


def assert_transformers_agrees(python, folders, chats):
    script = Path(__file__).with_name("in_transformers.py")
    run = subprocess.run(
        [python, script],
        input=json.dumps([list(map(str, folders)), chats]),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "USE_TORCH": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    for folder, theirs in zip(folders, json.loads(run.stdout), strict=True):
        encoder = ChatEncoder(folder)
        assert (theirs["size"], tuple(theirs["stop_ids"])) == (encoder.vocab_size, encoder.stop_ids), folder
        for (messages, tools), result in zip(chats, theirs["chats"], strict=True):
            example = encoder.encode(messages, tools)
            assert result == {
                "text": render(messages, tools),
                "ids": example.tokens.tolist(),
                "mask": example.loss_weight.tolist(),
                "prompt": encoder.encode_prompt(messages, tools, enable_thinking=False),
            }, folder


def test_text_ids_and_masks_for_every_style(python, folders, chats, tmp_path):
    checked = list(folders.values())
    # A model's config.json beside the tokenizer must not make transformers choose another class for it.
    for model_type in ("llama", "qwen3"):
        checked.append(shutil.copytree(folders["gpt2"], tmp_path / model_type))
        (checked[-1] / "config.json").write_text(json.dumps({"model_type": model_type}))
    if hasattr(tokenizers.Tokenizer, "compile"):
        for style, build in STYLES.items():
            tokenizers.Tokenizer.from_str(json.dumps(build())).save(tmp_path / "saved.json")
            checked.append(tmp_path / f"saved-{style}")
            prepare_tokenizer(tmp_path / "saved.json", checked[-1])
    assert_transformers_agrees(python, checked, chats)


@pytest.mark.hub
def test_text_ids_and_masks_for_tokenizers_from_the_hub(python, chats, tmp_path):
    pytest.importorskip("huggingface_hub")
    gpt2 = prepare_tokenizer("openai-community/gpt2", tmp_path / "gpt2")
    smol = prepare_tokenizer("hf://HuggingFaceTB/SmolLM2-135M-Instruct@main", tmp_path / "smol")
    assert (gpt2.new_ids, gpt2.stop_ids) == (tuple(range(50257, 50267)), (50260, 50256))
    assert (smol.new_ids, smol.stop_ids) == (tuple(range(49152, 49162)), (49155, 2))
    assert_transformers_agrees(python, [tmp_path / "gpt2", tmp_path / "smol"], chats)
