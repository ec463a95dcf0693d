"""Curves and their bands, and `delphi status`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from in_process import run
from marin_data import MixtureData
from marin_steps import StepError

from experiments.cli import main
from experiments.runs import Lab
from experiments.runs.run_log import read_log
from experiments.studies.curves.study import ForecastCurves


def delphi(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def status(ladder, *arguments):
    return json.loads(delphi("status", ladder.file, "--json", *arguments).stdout)["runs"]


def forget_the_target(ladder):
    (folder,) = ladder.outcome["target"]["runs"]
    for kind in "runs", "scores":
        shutil.rmtree(ladder.store / kind / Path(folder).parent.name)
    return ladder.store / "runs" / Path(folder).parent.name / Path(folder).name


def test_the_target_keeps_to_a_band_that_was_stored_before_it(undisturbed):
    (course,) = undisturbed.outcome["curves"]
    assert course["on_track"]
    assert len(course["curve"]) >= 18
    assert all(point["low"] <= point["observed"] <= point["high"] for point in course["curve"])
    assert course["final"]["low"] < undisturbed.outcome["target"]["observed"] < course["final"]["high"]
    (band,) = undisturbed.records("forecasts-of-curves").values()
    assert band["finished"] < max(record["finished"] for record in undisturbed.records("runs").values())
    assert "The targets&#39; curves" in Path(undisturbed.outcome["report"]).read_text("utf-8")


def test_status_changes_nothing_and_needs_neither_text_nor_its_list(finished):
    before = {path: path.stat().st_mtime_ns for path in finished.store.rglob("*")}
    *sweep, target = runs = status(finished)
    assert {(each["state"], each["share"], each["on_track"], each["final"]) for each in sweep} == {
        ("finished", 1, None, None)
    }
    assert (target["on_track"], target["final"]["loss"]) == (True, finished.outcome["target"]["observed"])
    assert before == {path: path.stat().st_mtime_ns for path in finished.store.rglob("*")}
    shutil.rmtree(finished.store / "status")
    (finished.folder / "prose.jsonl").unlink()
    assert status(finished) == runs


def test_status_of_a_ladder_that_has_not_started(fresh):
    assert {(each["state"], each["share"]) for each in status(fresh)} == {("waiting", 0)}
    assert not fresh.store.exists()


@pytest.mark.full
def test_a_source_that_turns_to_noise_is_flagged_named_and_can_stop_the_run(finished, monkeypatch, capfd):
    folder, plain_rows, seen = forget_the_target(finished), MixtureData.rows, []
    half = finished.outcome["target"]["tokens"] // 16 // 2

    def rows(data, start, stop):
        batch = plain_rows(data, start, stop)
        noisy = (np.arange(start, stop) >= half) & (np.array(data.row_sources(start, stop)) == "tokens/prose")
        batch.tokens[noisy] = np.random.default_rng(start).integers(256, size=batch.tokens[noisy].shape)
        if start > half / 2 and not seen:
            seen.append(status(finished, "--report", finished.folder / "so-far.html")[-1])
        return batch

    monkeypatch.setattr(MixtureData, "rows", rows)
    finished.edit("[recipe]", "[watch]\nstop = true\n[recipe]")
    with pytest.raises(StepError, match=r"left its band at 5\d% .* saved and stopped"):
        run(finished, stale="warn")
    (going,), stopped = seen, status(finished)[-1]
    assert (going["state"], going["on_track"], going["seconds_left"] > 0) == ("running", True, True)
    assert 0.15 < going["share"] < 0.35
    assert "Band as it went" in (finished.folder / "so-far.html").read_text("utf-8")
    assert (stopped["on_track"], stopped["spikes"][0]["source"]) == (False, "prose")
    assert stopped["spikes"][0]["step"] == half // 8

    finished.edit("stop = true", "")
    outcome = run(finished, stale="warn")
    assert "Warning: the run left its band at 5" in capfd.readouterr().err
    assert "left its band at 5" in outcome["warnings"][-1]
    assert "left its band at 5" in outcome["page"]
    assert outcome["spikes"][-1]["step"] >= half // 8
    assert sum("run/platform" in record for record in read_log(folder)) == 2


@pytest.mark.full
def test_watching_changes_no_weight(finished, monkeypatch):
    def weights(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("checkpoints/final-*/arrays/*/c*")}

    found = []
    for is_watched in True, False:
        folder = forget_the_target(finished)
        if not is_watched:
            monkeypatch.setattr(Lab, "sample", lambda *_: None)
            monkeypatch.setattr(ForecastCurves, "is_asked", lambda *_: False)
        run(finished, stale="warn")
        assert any("eval/macro_bpb" in record for record in read_log(folder)) == is_watched
        found.append(weights(folder))
    assert found[0] and found[0] == found[1]
