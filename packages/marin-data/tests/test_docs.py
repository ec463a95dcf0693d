"""The examples of the README and of the format's page."""

import gzip
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from corpora import ids_of, jsonl, numbered, save_tokenizer, write
from marin_data import TokenizedCache
from marin_data._cli import main

TESTS = Path(__file__).resolve().parent


def examples(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


FIRST, PYTORCH, *OTHERS = examples(TESTS.parent / "README.md", "python")


@pytest.fixture
def after_first_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(tmp_path / "openai-community/gpt2")  # A path that exists is never looked up on the Hub.
    write(tmp_path / "wiki/0.jsonl.gz", gzip.compress(jsonl(numbered("wiki", 1500))))
    write(tmp_path / "books/one.txt", "\n".join(numbered("book", 400)).encode())
    names = {}
    exec(FIRST, names)
    return names


def test_the_readmes_examples_and_commands_run(after_first_example, hub):
    card = [{"config_name": "sample-10BT", "data_files": "sample/*"}]
    hub.publish("HuggingFaceFW/fineweb-edu", {"sample/0.jsonl": jsonl(numbered("the words of a web page", 1500))}, card)
    assert len(OTHERS) == 4
    exec("\n".join(OTHERS), after_first_example)
    _, commands = examples(TESTS.parent / "README.md", "sh")
    for command in commands.splitlines():
        result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output


@pytest.mark.full
def test_the_readme_feeds_pytorch(after_first_example, run_with_torch):
    printed = run_with_torch(PYTORCH)
    batches = [after_first_example["data"].rows(8 * step, 8 * step + 8) for step in range(100, 104)]
    assert printed.splitlines() == [f"torch.Size([8, 1024]) {batch.tokens.sum()}" for batch in batches]


def test_the_format_pages_example_reads_a_document(tmp_path, monkeypatch):
    if not (page := TESTS / "../../../docs/cache-format.md").exists():
        pytest.skip("the repository's docs are not here")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TESTS / "stored/text-v1", "cache")
    names = {}
    exec(*examples(page, "python"), names)
    assert names["first_document"].tolist() == ids_of(TokenizedCache("cache"))[0]
