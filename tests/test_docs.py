"""The manual's examples run, its commands and keys exist, and its links lead somewhere."""

import re
import shlex
import tomllib
import typing
from collections import defaultdict
from pathlib import Path

import pydantic
import pytest
from in_process import expected_runs, run
from marin_data import TokenizeConfig, tokenize

from experiments.cli import main
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.tables import Table
from experiments.workflow.settings import STUDIES, Ladder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "DEVELOPERS.md", *sorted(ROOT.glob("packages/*/*.md"))]
TOP_LEVEL = "LADDER.toml"


def fenced(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def examples(language):
    """An example that has a `Lab` trains models, which is slow."""
    return [
        pytest.param(code, id=f"{page.name}-{index}", marks=[pytest.mark.full] if "Lab(" in code else [])
        for page in PAGES
        for index, code in enumerate(fenced(language, page.read_text("utf-8")))
    ]


def code_spans(text):
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))


@pytest.mark.parametrize("code", examples("python"))
def test_a_python_example_runs(code, fresh, monkeypatch):
    monkeypatch.chdir(fresh.folder)
    write_byte_tokenizer(ByteTokenizer("bytes"))
    tokenize(TokenizeConfig(["prose.jsonl"], "cache", "bytes"))
    exec(code, {})


@pytest.mark.parametrize("text", examples("toml"))
def test_a_ladder_example_gives_runs(text, tmp_path):
    if "sources" not in tomllib.loads(text):
        text = f'budgets = [3e18, 9e18, 3e19]\nrecipe.name = "delphi"\nsources.a = {{ path = "a", weight = 1 }}\n{text}'
    (tmp_path / "LADDER.toml").write_text(text)
    assert expected_runs(tmp_path / "LADDER.toml", str(tmp_path / "store"))


@pytest.mark.full
def test_the_example_of_a_study_joins_a_ladder(fresh, monkeypatch):
    (code,) = fenced("python", (ROOT / "docs/architecture.md").read_text("utf-8"))
    exec(code, example := {})
    with_noise = pydantic.create_model("WithNoise", __base__=Ladder, noise=(example["Noise"] | None, None))
    monkeypatch.setattr("experiments.workflow.file.Ladder", with_noise)
    monkeypatch.setattr("experiments.workflow.walk.STUDIES", (STUDIES[0], example["MeasureNoise"]))
    fresh.edit("[recipe]", "[noise]\n[recipe]")

    assert [each.seed for each in expected_runs(fresh.file)] == [0, 1, 2]
    outcome = run(fresh)
    assert [row["role"] for row in outcome["rows"]] == ["noise"] * 3
    assert outcome["noise"] > 0
    assert f"{outcome['noise']:.4f} bits per byte" in outcome["text"]
    assert f"{outcome['noise']:.4f} bits per byte" in outcome["page"]


def test_every_delphi_command_in_the_manual_parses():
    text = "\n".join(block for page in PAGES for block in fenced("sh", page.read_text("utf-8")))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"[ /]delphi (\w.*)", text)]
    assert {name for name, *_ in commands} == set(main.commands)
    for name, *arguments in commands:
        main.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("name", main.commands)
def test_every_flag_is_on_a_page_about_its_command(name):
    texts = [text for page in PAGES if f"delphi {name}" in (text := page.read_text("utf-8"))]
    code = " ".join(piece for text in texts for piece in (*code_spans(text), *fenced("sh", text)))
    flags = {flag for parameter in main.commands[name].params for flag in parameter.opts if flag.startswith("-")}
    assert flags - set(re.findall(r"--[\w-]+", code)) == set()


def tables_within(annotation, name):
    """Each class of table that a value of this type can hold, with that table's name in TOML."""
    if isinstance(annotation, type) and issubclass(annotation, Table):
        yield annotation, name
        for key, field in annotation.model_fields.items():
            yield from tables_within(field.annotation, key if name == TOP_LEVEL else f"{name}.{key}")
    for inner in typing.get_args(annotation):
        yield from tables_within(inner, f"{name}.NAME" if typing.get_origin(annotation) is dict else name)


def documented_keys(text):
    """By the TOML table that they are documented for.

    A Markdown table or a paragraph is about the TOML table that its first code span names, such as `[sweep]`. Of a
    Markdown table, only the first column counts.
    """
    keys = defaultdict(set)
    for passage in re.sub(r"```.*?```", "", text, flags=re.DOTALL).split("\n\n"):
        first_column = " ".join(re.findall(r"^\|([^|]*)\|", passage.strip(), re.MULTILINE))
        about, *spans = code_spans(first_column or passage) or [""]
        if about.startswith("[") or about == TOP_LEVEL:
            keys[about.strip("[]")].update(spans)
    return keys


def test_a_key_counts_only_for_its_own_table():
    text = "| `[tune]` | |\n|---|---|\n| `batch` | Not `seed` |\n\n`[[stages]]` has `at`.\n\nA `seed` of `[search]`."
    assert documented_keys(text) == {"tune": {"batch"}, "stages": {"at"}}


def test_every_key_is_documented_for_its_own_table():
    documented = documented_keys("\n\n".join(page.read_text("utf-8") for page in PAGES))
    names = defaultdict(list)
    for table, name in tables_within(Ladder, TOP_LEVEL):
        names[table].append(name)
    assert {"sources.NAME", "hardware.slurm", "targets", "tune"} <= {name for own in names.values() for name in own}
    missing = [
        f"{key}: give it a row in the Markdown table that is headed `[{own[0]}]`"
        for table, own in names.items()
        for key in table.model_fields
        if not any(key in documented[name] for name in own)
    ]
    assert missing == []


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
