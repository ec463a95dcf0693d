"""What later releases must keep: the exported interface, the stored folder, and the README's examples."""

import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import marin_sft
import pytest
from chats import assistant, call, user
from marin_sft import ChatEncoder, ChatError, prepare_tokenizer, render
from small_tokenizers import gpt2_style, save

TESTS = Path(__file__).parent
STORED = TESTS / "stored/tokenizer-v1"
README = (TESTS.parent / "README.md").read_text(encoding="utf-8")


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def interface():
    for name in marin_sft.__all__:
        value = getattr(marin_sft, name)
        if inspect.isfunction(value):
            yield name + signature(value)
        elif not inspect.isclass(value):
            yield f"{name}: {type(value).__name__}"
        elif issubclass(value, Exception):
            yield f"class {name}({value.__base__.__name__})"
        else:
            yield f"class {name}{signature(value)}"
            if not dataclasses.is_dataclass(value):
                yield from (f"    .{attribute}" for attribute in inspect.get_annotations(value))
            for attribute, member in vars(value).items():
                if not attribute.startswith("_") and (callable(member) or isinstance(member, property)):
                    yield f"    .{attribute}{signature(member) if callable(member) else ''}"


def test_exported_names_and_signatures():
    assert list(interface()) == (TESTS / "interface.txt").read_text().splitlines()


def test_a_folder_of_format_version_1_opens_and_gives_the_same_ids():
    example = ChatEncoder(STORED).encode([assistant("ab ab")])
    assert example.tokens.tolist() == [271, 272, *b"system", 273, 256, 274, 272, *b"assistant", 273, 256, 261, 262, 274]
    assert example.loss_weight.tolist() == [0] * 23 + [1] * 3


def test_a_newer_format_version_is_refused_by_name(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "newer")
    (folder / "tokenizer_config.json").write_text(json.dumps({"marin_sft_format": 2}))
    with pytest.raises(ChatError, match="format version 2"):
        ChatEncoder(folder)
    with pytest.raises(ChatError, match="format version 2"):
        prepare_tokenizer(folder, tmp_path / "out")


def test_the_readmes_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A path that exists is never looked up on the Hub.
    save(gpt2_style(), tmp_path / "openai-community/gpt2")
    examples = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert len(examples) == 3
    exec("\n".join(examples), {})


def test_the_readme_shows_the_real_format():
    calls = [call("weather", {"city": "Oslo"})]
    messages = [
        user("Is it raining in Oslo?"),
        assistant("One moment.", reasoning_content="I should look it up.", tool_calls=calls),
        {"role": "tool", "content": "rain"},
        assistant("Yes."),
    ]
    assert f"```text\n{render(messages)}\n```" in re.sub("[⟦⟧]", "", README)
