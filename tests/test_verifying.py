"""`delphi rows`, `lock` and `verify`, and the model card."""

import hashlib
import json
import re
import shutil

import pytest
from click.testing import CliRunner
from in_process import run
from marin_data import MixtureData
from miniature import Miniature

from experiments.cli import main
from experiments.workflow.opening import open_workflow
from experiments.workflow.running import run_workflow


def delphi(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def locked(undisturbed, tmp_path_factory):
    ladder = Miniature(shutil.copytree(undisturbed.folder, tmp_path_factory.mktemp("locked") / "ladder"))
    assert delphi("lock", ladder.file).exit_code == 0
    return ladder


@pytest.fixture
def copy(locked, tmp_path):
    """What a stranger gets."""
    return Miniature(shutil.copytree(locked.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("store")))


def edit_lock(ladder, change):
    lock = json.loads((ladder.folder / "LADDER.lock").read_text())
    change(lock)
    (ladder.folder / "LADDER.lock").write_text(json.dumps(lock))


def test_rows_lead_to_their_lines(undisturbed):
    rows = json.loads(delphi("rows", undisturbed.file, "--step", 7, "--json").stdout)["rows"]
    assert len(rows) == 8
    for row in rows:
        for segment in row["segments"]:
            assert segment["file"] == f"{row['source']}.jsonl"
            line = (undisturbed.folder / segment["file"]).read_text().splitlines()[segment["line"] - 1]
            assert segment["text"].partition("<|")[0].strip("\ufffd") in json.loads(line)["text"]
    assert "has the steps from 0 to" in delphi("rows", undisturbed.file, "--step", 10**6).output


def test_a_lock_is_small_and_names_no_place(locked):
    text = (locked.folder / "LADDER.lock").read_text()
    assert len(text) < 15_000
    assert str(locked.folder.parent) not in text
    assert hashlib.sha256((locked.folder / "code.jsonl").read_bytes()).hexdigest() in text


def test_another_programs_lock_is_left_alone(fresh):
    (fresh.folder / "LADDER.lock").write_text("version = 1")
    assert "would be overwritten" in delphi("lock", fresh.file).output


def test_a_copy_without_a_store_is_verified(copy):
    result = delphi("verify", copy.file)
    assert (result.exit_code, "the rows of 10 runs" in result.stdout) == (0, True)
    assert not copy.store.exists()


def test_other_text_is_named_and_cannot_be_locked(copy, finished):
    for ladder in copy, finished:
        with (ladder.folder / "code.jsonl").open("a") as file:
            file.write('{"text": "One more."}\n')
    assert "differs from the lock in text: code" in delphi("verify", copy.file).output
    assert "has changed since it was adopted" in delphi("lock", finished.file).output


@pytest.mark.full
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("weight = 0.7", "weight = 0.6", "weights: code"),
        ("validation_share = 0.1", "validation_share = 0.11", "rows"),
        ("min_steps = 5", "min_steps = 5, beta1 = 0.8", "fingerprint"),
        ("validation_rows = 128", "validation_rows = 64", "scores on other text or in another way"),
        ("[recipe]", "[tokenizer]\ntrain = 300\n[recipe]", "tokenizers"),
        ("targets = [5e9]", "", "which this ladder does not train"),
    ],
)
def test_an_edit_to_the_file_is_named(copy, old, new, named):
    copy.edit(old, new)
    result = delphi("verify", copy.file)
    assert (result.exit_code, named in result.output.splitlines()[-1]) == (1, True)


@pytest.mark.full
def test_an_edit_to_the_lock_is_named(copy, locked):
    edit_lock(copy, lambda lock: list(lock["scores"].values())[1].update(bits_per_byte=4.0))
    assert delphi("verify", copy.file).exit_code == 1
    assert "in scores: scores/" in delphi("verify", copy.file, "--store", locked.store).output
    edit_lock(copy, lambda lock: lock.pop("runs"))
    assert "is damaged" in delphi("verify", copy.file).output


@pytest.mark.full
def test_a_replay_tells_equal_bits_from_rounding_and_from_another_run(copy):
    def nudge(lock):
        lock["runs"][0]["replay"][0]["train/loss"] *= 1 + 1e-6
        lock["runs"][1]["replay"][0]["train/loss"] *= 1.01

    edit_lock(copy, nudge)
    done = copy.delphi("verify", copy.file, "--replay", check=False)
    first, second, *others = done.stdout.splitlines()[1:]
    assert (done.returncode, first[-15:], second[-13:]) == (1, "up to rounding.", "do not agree.")
    assert [line[-12:] for line in others] == ["bit for bit."] * 8


@pytest.mark.full
def test_a_cleaned_run_with_stages_shows_what_it_read_and_replays_from_a_kept_checkpoint(fresh, monkeypatch):
    (fresh.folder / "filters.py").write_text("def keep(text):\n    return len(text) % 3 > 0\n")
    fresh.edit("budgets = [4e8, 1e9, 2.5e9]", "stages = [{ at = 0.5, weights = { prose = 1 } }]")
    fresh.edit("[5e9]", "[{ width = 8, tokens = 12800, batch_size = 8 }]")
    fresh.edit("weight = 0.7", 'weight = 0.7\nclean = { filter = "filters.py:keep" }')
    fresh.edit("[recipe]", "[watch]\ncheckpoints = 4\n[recipe]")
    log, plain_rows = {}, MixtureData.rows

    def rows(data, start, stop):
        batch = plain_rows(data, start, stop)
        log.update(zip(range(start, stop), batch.tokens.tolist(), strict=True))
        return batch

    monkeypatch.setattr(MixtureData, "rows", rows)
    run(fresh)
    read = log.copy()
    shown = json.loads(delphi("rows", fresh.file, "--step", 80, "--json").stdout)["rows"]
    lines = (fresh.folder / "prose.jsonl").read_text().splitlines()
    for number, row in enumerate(shown, 80 * 8):
        text = row["segments"][0]["text"].partition("<|")[0]
        assert bytes(token for token in read[number] if token < 256).startswith(text.strip("\ufffd").encode())
        assert text.strip("\ufffd") in json.loads(lines[row["segments"][0]["line"] - 1])["text"]
    assert "Wrote" in delphi("lock", fresh.file).output
    said = delphi(
        "verify",
        fresh.file,
        "--store",
        fresh.store,
        "--replay",
    ).stdout
    assert re.findall(r"steps (\d+) to (\d+) agree", said) == [("0", "4"), ("75", "79")]
    (fresh.folder / "filters.py").write_text("def keep(text):\n    return len(text) % 4 > 0\n")
    assert "in code: mixture/keep" in fresh.delphi("verify", fresh.file, check=False).stderr


@pytest.mark.full
def test_an_export_has_a_card_and_the_lock_and_loses_no_file(locked, undisturbed, tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    assert delphi("export", locked.file, tmp_path).exit_code == 0
    card, lock = (tmp_path / "README.md").read_text(), (locked.folder / "LADDER.lock").read_bytes()
    assert f"{undisturbed.outcome['target']['observed']:.4f}" in card
    assert all(
        part in card for part in ("| prose | 70.0% |", "AdamH(", "5e+09 FLOPs", hashlib.sha256(lock).hexdigest())
    )
    assert (tmp_path / "LADDER.lock").read_bytes() == lock
    assert [file.read_text() for file in tmp_path.glob("README.md.*")] == ["Mine"]


@pytest.mark.full
def test_a_run_from_a_base_shows_the_rows_after_its_bases_and_is_verified(fresh):
    fresh.edit("budgets = [4e8, 1e9, 2.5e9]\n", "")
    fresh.edit("[5e9]", "[{ width = 8, tokens = 12800, batch_size = 8 }, { width = 8, tokens = 6400, batch_size = 8 }]")
    short = min(run(fresh)["rows"], key=lambda row: int(row["tokens"]))["name"]
    sources = fresh.file.read_text().partition("[sources.prose]")[2].partition("[recipe]")[0]
    base = f'init = {{ ladder = "LADDER.toml", run = "{short}" }}'
    fresh.file = fresh.folder / "next.toml"
    fresh.file.write_text(
        f'store = "next"\n{base}\ntargets = [{{ tokens = 6400, batch_size = 8 }}]\n[sources.prose]{sources}'
    )
    run_workflow(open_workflow(fresh.file, only_to_read=True))
    onward = delphi("rows", fresh.file, "--step", 0).stdout
    assert onward == delphi("rows", fresh.folder / "LADDER.toml", "--step", 50).stdout != ""
    assert delphi("lock", fresh.file).exit_code == 0
    assert delphi("verify", fresh.file, "--replay").stdout.endswith(("bit for bit.\n", "up to rounding.\n"))
