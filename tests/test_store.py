"""A ladder's store, in the hands of someone who edits, deletes and tidies."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from in_process import run
from marin_steps import StepError
from miniature import DELPHI, Miniature

from experiments.cli import main
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer


def one_model(ladder):
    ladder.edit("budgets = [4e8, 1e9, 2.5e9]\n", "")
    ladder.edit("[5e9]", "[{ width = 8, tokens = 1e4 }]")


def target_folder(ladder):
    (folder,) = ladder.store.glob("runs/d8-t237312-s0/1-*")
    return folder


@pytest.mark.parametrize("name", ["notes::v2", "exp[1]", "a b?*"])
@pytest.mark.full
def test_a_folders_name_is_only_a_name(tmp_path, name):
    (tmp_path / "notes").write_text("mine")
    one_model(ladder := Miniature(tmp_path / name))
    assert run(ladder)["trained"] == 1
    assert CliRunner().invoke(main, ["export", str(ladder.file), str(ladder.folder / "out")]).exit_code == 0
    assert (tmp_path / "notes").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {name, "notes"}


@pytest.mark.full
def test_runs_are_stale_once_their_text_has_changed_though_its_cache_is_gone(finished):
    shutil.rmtree(finished.store / "tokens")
    shutil.rmtree(finished.store / "text/prose")
    lines = (text := finished.folder / "prose.jsonl").read_text().splitlines(keepends=True)
    text.write_text("".join(lines[::2]))
    with pytest.raises(StepError, match=r"(?s)stale.*text/prose"):
        run(finished)
    assert run(finished, stale="warn")["stale"] >= 10


def test_the_file_beside_a_tokenizer_is_tracked(fresh):
    one_model(fresh)
    write_byte_tokenizer(ByteTokenizer(str(fresh.folder / "bytes")))
    fresh.edit("[recipe]", '[tokenizer]\npath = "bytes/tokenizer.json"\n[recipe]')
    run(fresh)
    settings = fresh.folder / "bytes/tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"eos_token": "<|begin_of_text|>"}))
    with pytest.raises(StepError, match=r"tokenizer_config\.json"):
        run(fresh)


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: re.sub(r'("available_tokens": )\d', r"\g<1>7", text)])
def test_a_damaged_record_costs_no_training(finished, damage):
    (record,) = finished.records("runs/d8-t237312-s0")
    assert damage(record.read_text()) != record.read_text()
    record.write_text(damage(record.read_text()))
    outcome = run(finished)
    assert (outcome["trained"], outcome["target"]["observed"]) == (0, finished.outcome["target"]["observed"])


def test_notes_in_a_runs_folder_are_kept_and_train_nothing(finished):
    (notes := target_folder(finished) / "notes.txt").write_text("mine")
    assert run(finished, stale="rebuild")["trained"] == 0
    notes.write_text("mine, edited")
    assert (run(finished)["trained"], notes.read_text()) == (0, "mine, edited")


@pytest.mark.full
def test_a_bad_line_is_named_and_either_remedy_works(fresh):
    one_model(fresh)
    good = (text := fresh.folder / "prose.jsonl").read_text()
    text.write_text(good + "{broken\n")
    with pytest.raises(StepError, match=r"(?s)prose\.jsonl.*skip_bad_records"):
        run(fresh)
    text.write_text(good)
    assert run(fresh)["trained"] == 1

    text.write_text(good + "{broken\n")
    fresh.edit("weight = 0.7", "weight = 0.7\nversion = 2\nskip_bad_records = true")
    assert run(fresh)["trained"] == 1


@pytest.mark.full
def test_garbage_collection_keeps_what_the_ladder_file_wants(fresh):
    one_model(fresh)
    (unwanted,) = run(fresh)["target"]["runs"]
    fresh.edit("tokens = 1e4", "tokens = 2e4")
    wanted = run(fresh)["target"]
    command = [Path(DELPHI).with_name("marin-steps"), "gc", fresh.file, "--store", fresh.store, "--delete"]
    subprocess.run(command, check=True, capture_output=True)
    outcome = run(fresh)
    assert (Path(unwanted).exists(), outcome["built"], outcome["target"]) == (False, 0, wanted)


@pytest.mark.full
def test_garbage_collection_spares_a_ladder_that_is_unfinished(finished):
    finished.edit("[4e8, 1e9, 2.5e9]", "[4e8, 7e8, 2.5e9]")
    before = finished.records()
    command = [Path(DELPHI).with_name("marin-steps"), "gc", finished.file, "--store", finished.store, "--delete"]
    assert "not finished" in subprocess.run(command, capture_output=True, text=True).stderr
    assert finished.records() == before


@pytest.mark.parametrize("piece", ["runs/d8-t237312-s0", "scores", "forecasts", "leaks", "token-counts", "report"])
@pytest.mark.full
def test_whatever_is_deleted_is_built_again(finished, piece):
    shutil.rmtree(finished.store / piece)
    outcome = run(finished, stale="rebuild")  # This process has one device, so it rounds otherwise than a worker.
    assert outcome["trained"] == piece.startswith("runs/")
    assert outcome["target"]["observed"] == pytest.approx(finished.outcome["target"]["observed"], rel=0.02)
