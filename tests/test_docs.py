"""The manual's examples run, its commands and keys exist, and its links lead somewhere."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from in_process import expected_runs
from marin_data import TokenizeConfig, tokenize

from experiments.cli import main
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.tables import Table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.name}-{index}")
        for page in PAGES
        for index, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(code, fresh, monkeypatch):
    monkeypatch.chdir(fresh.folder)
    write_byte_tokenizer(ByteTokenizer("bytes"))
    tokenize(TokenizeConfig(["prose.jsonl"], "cache", "bytes"))
    exec(code, {})


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_ladder_example_gives_runs(text, tmp_path):
    if "sources" not in tomllib.loads(text):
        text = f'budgets = [3e18, 9e18, 3e19]\nrecipe.name = "delphi"\nsources.a = {{ path = "a", weight = 1 }}\n{text}'
    (tmp_path / "LADDER.toml").write_text(text)
    assert expected_runs(tmp_path / "LADDER.toml", str(tmp_path / "store"))


def test_every_delphi_command_in_the_manual_parses():
    text = "\n".join(block.values[0] for block in blocks("sh"))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"[ /]delphi (\w.*)", text)]
    assert {name for name, *_ in commands} == set(main.commands)
    for name, *arguments in commands:
        main.commands[name].make_context(name, arguments)


def test_every_key_and_flag_is_in_the_manual():
    code = " ".join(span for page in PAGES for span in re.findall(r"`+([^`]+)`+", page.read_text("utf-8")))
    words = set(re.findall(r"[\w-]+", code))
    keys = {key for table in Table.__subclasses__() for key in table.model_fields}
    flags = {flag for command in main.commands.values() for parameter in command.params for flag in parameter.opts}
    assert (keys | {flag for flag in flags if flag.startswith("-")}) - words == set()


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("packages/*/README.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
