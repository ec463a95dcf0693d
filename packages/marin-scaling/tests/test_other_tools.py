"""Trackers' exports, compressed files, frames, and columns that change what the others mean."""

import bz2
import gzip
import io
import lzma
import math
import re
import shlex
import zipfile
from dataclasses import asdict, replace

import pytest
from marin_scaling import (
    ScalingError,
    ScalingWarning,
    compare_variants,
    fit_mixture_law,
    fit_scaling_laws,
    fit_tuning,
    forecast_loss,
    next_runs,
    read_runs,
    read_tuning_runs,
)
from sweeps import BUDGETS, grid, sweep, table

pytestmark = pytest.mark.filterwarnings("ignore::marin_scaling.ScalingWarning")

RUNS = sweep(BUDGETS[:3], noise=0.001)
ROWS = [{"label": r.label, "flops": r.flops, "params": r.params, "tokens": r.tokens, "loss": r.metric} for r in RUNS]
TEXT = table(RUNS).encode()
TRIAL = {"params": 2e7, "tokens": 4e8, "lr": 0.001, "loss": 3.5}


def zipped(data, names=("runs.csv",)):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


def zstd(data):
    return pytest.importorskip("backports.zstd", reason="needs the zstd extra").compress(data)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_a_compressed_table_is_read_whole_or_refused(tmp_path, compress):
    path, first, second = tmp_path / "runs.csv", compress(TEXT[:500]), compress(TEXT[500:])
    path.write_bytes(first + second)
    assert read_runs(path) == RUNS
    for damaged in (second[:-9], b"x" + second[1:]):
        path.write_bytes(first + damaged)
        with pytest.raises(ScalingError, match="damaged"):
            read_runs(path)


def test_an_archive_must_hold_one_table_within_the_limit(tmp_path, monkeypatch):
    path = tmp_path / "runs.csv.zip"
    path.write_bytes(zipped(TEXT))
    assert read_runs(path) == RUNS
    monkeypatch.setattr("marin_scaling._table.files.MOST_BYTES", 10**4)
    for data, message in ((zipped(TEXT, "ab"), "several files"), (gzip.compress(TEXT * 100), "limit")):
        path.write_bytes(data)
        with pytest.raises(ScalingError, match=message):
            read_runs(path)


def test_the_csv_of_wandbs_export_script(tmp_path):
    summary = "{'val_loss': %s, 'tokens': 400000000, 'lr': 0.0, 'note': 'a, b; c%s', '_wandb': {'runtime': 3}}"
    long = "x" * 200_000
    config = "{'learning_rate': %s, 'n_params': 20000000, 'betas': [0.9, 0.95], 'bias': False}"
    lines = [
        f'{i},"{summary % (loss, long)}","{config % lr}",r{i}' for i, (loss, lr) in enumerate([(3.5, 1e-3), ("nan", 1)])
    ]
    (tmp_path / "project.csv").write_text("\n".join([",summary,config,name", *lines]))
    sound, diverged = read_tuning_runs(tmp_path / "project.csv")["runs"]
    assert (sound.params, sound.tokens, sound.learning_rate, sound.loss) == (2e7, 4e8, 0.001, 3.5)
    assert math.isnan(diverged.loss)


@pytest.mark.parametrize("name", ["active_params", "Activated Parameters", "params_active", "n_active"])
def test_compute_is_spent_on_the_active_parameters(name):
    rows = [{"params": 8e8, name: active, "tokens": 1e9, "loss": 3} for active in (1e8, None)]
    assert [(run.params, run.flops) for run in read_runs(rows)] == [(1e8, 6e17), (8e8, 4.8e18)]
    assert read_runs(rows, columns={"params": "params"})[0].params == 8e8


@pytest.mark.parametrize(
    "cells",
    [
        {"batch_size": 12, "gradient_accumulation_steps": 40, "block_size": 1024},
        {"batch_size": 12, "accumulate_grad_batches": 40, "seq_len": 1024, "devices": 1},
        {"per_device_train_batch_size": 12, "grad_accum": 5, "world_size": 8, "max_seq_length": 1024},
        {"global_batch_size": 480, "micro_batch_size": 12, "grad_accum": 5, "world_size": 8, "seq_length": 1024},
        {"batch_size": 480, "micro_batch_size": 12, "grad_accum": 40, "seq_len": 1024},
        {"batch_tokens": 491520, "gradient_accumulation_steps": 40, "seq_len": 1024},
    ],
)
def test_a_batch_is_the_tokens_of_one_optimizer_step(cells):
    assert read_tuning_runs([TRIAL | cells])["runs"][0].batch_tokens == 491520


def test_a_batch_that_may_be_one_devices_is_refused_with_the_products_that_settle_it():
    rows = [TRIAL | {"batch_size": 12, "world_size": 8, "seq_len": 1024}]
    with pytest.raises(ScalingError, match="may or may not include 'world_size'") as refusal:
        read_tuning_runs(rows)
    mappings = [dict([shlex.split(flag)[0].split("=")]) for flag in re.findall("--column ('.*?')", str(refusal.value))]
    assert [read_tuning_runs(rows, columns=each)["runs"][0].batch_tokens for each in mappings] == [12288, 98304]


def test_any_count_may_be_a_product_of_columns_and_numbers():
    rows = [{"Size": 125, "Steps": 1000, "loss": 3}]
    (run,) = read_runs(rows, columns={"params": "size * 1e6", "tokens": "steps*4096"})
    assert (run.params, run.tokens) == (1.25e8, 4096000)


def test_two_columns_that_are_equally_likely_must_agree():
    assert read_tuning_runs([TRIAL | {"learning_rate": 0.001}])["runs"][0].learning_rate == 0.001
    with pytest.raises(ScalingError, match=r"'lr' and 'learning_rate' could both be the lr.*--column lr="):
        read_tuning_runs([TRIAL | {"learning_rate": 0.01}])


@pytest.mark.parametrize("state", ["PRUNED", "TrialState.RUNNING", "crashed", "KILLED", "FAIL", "TIMEOUT"])
def test_a_run_that_was_cut_short_is_set_aside(state):
    rows = [row | {"state": "COMPLETE"} for row in ROWS] + [ROWS[0] | {"loss": 9, "state": state}]
    with pytest.warns(ScalingWarning, match=f"Set aside as unfinished, by column 'state': 1 '{state}'"):
        assert read_runs(rows) == RUNS
    assert len(read_runs(rows, columns={"state": ""})) == len(rows)


def test_columns_that_only_look_like_a_field_are_passed_over():
    row = TRIAL | {"active": True, "name": "a", "config": {"name": "b"}, "batch_size": 1 << 16, "devices": "auto"}
    (run,) = read_tuning_runs([row], where={"active": "true"})["runs"]
    assert (run.params, run.batch_tokens, read_runs([row])[0].name) == (2e7, 1 << 16, "a")


def test_a_run_that_failed_with_no_loss_counts_as_diverged():
    assert math.isnan(read_runs([TRIAL | {"status": "Diverged"}])[0].metric)
    assert math.isnan(read_runs([TRIAL | {"state": "FAIL", "loss": None}])[0].metric)


@pytest.mark.parametrize(
    ("lengths", "rates", "batches"), [([1], [1, 2], [1, 4]), ([1, 4], [1, 2], [1]), ([1], [1], [1, 2, 3])]
)
def test_runs_of_one_name_with_other_settings_are_no_history(lengths, rates, batches):
    rows = [
        TRIAL | {"name": "gpt", "_step": 1200 * n // batch, "tokens": 4e8 * n, "lr": lr, "batch_tokens": batch << 16}
        for n in lengths
        for lr in rates
        for batch in batches
    ]
    assert len(read_tuning_runs(rows)["runs"]) == len(read_runs(rows)) == len(rows)


def test_a_history_may_log_its_rates_schedule():
    rows = [TRIAL | {"name": "gpt", "step": step, "tokens": 1e8 * step, "lr": 1 / step} for step in (1, 2, 4)]
    assert [run.tokens for run in read_runs(rows)] == [4e8]


@pytest.mark.parametrize("factor", [0.1, 0.8, 0.89])
@pytest.mark.parametrize("runs", [sweep(), sweep(sizes=(0.4, 0.8, 1.5, 2.8)), grid()], ids=["five", "four", "grid"])
def test_a_loss_that_is_too_low_condemns_no_other_run(runs, factor):
    for index, run in enumerate(runs):
        bad = replace(run, metric=factor * run.metric)
        left_out = fit_scaling_laws([*runs[:index], bad, *runs[index + 1 :]]).left_out["runs"]
        assert {left.record for left in left_out} <= {bad}


def frames():
    yield pytest.param(list, id="dicts")
    for library, name in (("pandas", "DataFrame"), ("polars", "DataFrame"), ("polars", "LazyFrame")):
        yield pytest.param(
            lambda rows, library=library, name=name: getattr(pytest.importorskip(library), name)(rows),
            id=f"{library}.{name}",
            marks=pytest.mark.full,
        )


@pytest.mark.parametrize("frame", list(frames()))
def test_every_call_takes_a_table_in_memory(frame):
    assert read_runs(frame(ROWS)) == RUNS
    assert forecast_loss(frame(ROWS), 1e21) == forecast_loss(RUNS, 1e21)
    both = ROWS + [row | {"label": "b", "loss": 0.9 * row["loss"]} for row in ROWS]
    assert compare_variants(frame(both), "runs")["b"].verdict == "better"
    options = [{"params": run.params, "tokens": run.tokens, "flops": run.flops} for run in sweep()]
    assert [r.params for r in next_runs([], frame(options), 1e22)] == [r.params for r in next_runs([], sweep(), 1e22)]

    trials = [TRIAL | {"lr": lr, "loss": loss} for lr, loss in ((1e-3, 3.6), (2e-3, 3.5), (4e-3, 3.6), (8e-3, None))]
    tuned = fit_tuning(frame(trials)).predict(2e7, 4e8)
    assert asdict(tuned)["learning_rate"] == pytest.approx(2e-3, rel=0.2)
    mixtures = [{"w_a": share, "w_b": 1 - share, "loss": 3 - share} for share in (0.1, 0.3, 0.5, 0.7, 0.9)]
    assert fit_mixture_law(frame(mixtures)).propose().weights["w_a"] > 0.9


@pytest.mark.full
def test_pandas_index_and_missing_values_are_read():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(ROWS).assign(seed=pandas.array([None] + [1] * 14, dtype="Int64")).set_index("label")
    assert [(run.label, run.seed) for run in read_runs(frame.rename(index={"runs": "a"}))[:2]] == [
        ("a", None),
        ("a", 1),
    ]
