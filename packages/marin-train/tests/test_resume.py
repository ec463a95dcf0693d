"""Runs that are stopped, damaged or moved, through `train` itself."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_train import (
    CheckpointConfig,
    Diverged,
    MeshConfig,
    MoeConfig,
    Muon,
    MuonH,
    Preempted,
    TrainError,
    evaluate,
    init_model,
    load_model,
    train,
)
from marin_train._checkpoint.checkpointer import Checkpointer
from marin_train._checkpoint.run import Run
from marin_train._model.digest import model_digest
from marin_train._training.pace import Pace
from own_models import SquaredRelu
from own_optimizers import Lion
from test_checkpoint import assert_same, files, flip_a_bit, names
from toy_data import CONFIG, MODEL, CountingRows, logged, toy_data

FINAL = "checkpoints/final-00000012"
EVERY_FOURTH = replace(CONFIG, checkpoints=CheckpointConfig(every_steps=4))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(CONFIG, toy_data(), folder, progress=False)
    return folder


def stop_at(step, folder, config=EVERY_FOURTH):
    def terminate(metrics):
        if metrics["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Preempted):
        train(config, toy_data(), folder, callback=terminate, progress=False)


def finish(folder, config=CONFIG, **options):
    """The first row that the run reads."""
    data = toy_data()
    train(config, data, folder, progress=False, **options)
    return min(data.reads, default=[None])[0]


def assert_identical(folder, unbroken):
    assert files(folder / FINAL) == files(unbroken / FINAL) != {}
    assert logged(folder) == logged(unbroken)
    assert logged(folder, "eval/macro_bpb") == logged(unbroken, "eval/macro_bpb")


def test_a_run_stopped_by_sigterm_resumes_to_the_same_bytes(tmp_path, unbroken):
    stop_at(8, tmp_path)
    assert finish(tmp_path) == 8 * CONFIG.batch_size
    assert_identical(tmp_path, unbroken)
    assert finish(tmp_path) is None, "a finished run has nothing left to read"
    assert_identical(tmp_path, unbroken)


def test_a_damaged_checkpoint_costs_only_the_steps_since_the_one_before(tmp_path, unbroken, caplog):
    stop_at(8, tmp_path)
    flip_a_bit(tmp_path / "checkpoints/step-00000008/arrays/model.layers.down/c.0.0.0")
    assert finish(tmp_path) == 4 * CONFIG.batch_size
    assert "step-00000008 is damaged" in caplog.text
    assert_identical(tmp_path, unbroken)
    for chunk in tmp_path.glob("checkpoints/*/arrays/model.head/c.*"):
        chunk.unlink()
    with pytest.raises(TrainError, match=r"No checkpoint .* can be read"):
        finish(tmp_path)


def test_another_model_or_other_rows_are_refused_and_nothing_is_lost(tmp_path):
    stop_at(4, tmp_path)
    before = files(tmp_path)
    for config, data, message in [
        (replace(CONFIG, model=replace(MODEL, num_layers=3)), toy_data(), r"another model \(num_layers: 2 -> 3\)"),
        (CONFIG, toy_data(seed=1), "other rows"),
        (replace(CONFIG, batch_size=4), toy_data(), "other rows"),
        (replace(CONFIG, z_loss=0.0), toy_data(), "other settings"),
        (replace(CONFIG, steps=25), toy_data(), r"other settings \(steps: 12 -> 25\).*continue_from"),
        (replace(CONFIG, compute_dtype="bfloat16"), toy_data(), "other settings .compute_dtype"),
    ]:
        with pytest.raises(TrainError, match=message):
            train(config, data, tmp_path, progress=False)
    assert files(tmp_path) == before


def test_a_new_run_continues_from_another(tmp_path, unbroken):
    stop_at(8, tmp_path / "trunk")
    assert finish(tmp_path / "branch", continue_from=tmp_path / "trunk") == 8 * CONFIG.batch_size
    assert files(tmp_path / "branch" / FINAL) == files(unbroken / FINAL)


@dataclass(frozen=True)
class Annealed(CountingRows):
    """Other rows from `turn` on."""

    turn: int = 0

    def _row(self, index):
        return super()._row(index + 1000 * (index >= self.turn))

    def identity(self, rows):
        return super().identity(rows) + "/annealed" * (rows > self.turn)


@pytest.mark.parametrize("step", [1, 7, 12])
def test_a_branch_equals_the_same_run_trained_whole(tmp_path, step):
    annealed = Annealed(turn=step * CONFIG.batch_size, validation=toy_data().validation)
    train(CONFIG, annealed, tmp_path / "whole", progress=False)
    train(CONFIG, toy_data(), tmp_path / "trunk", progress=False, until=step)
    annealed.reads.clear()
    train(CONFIG, annealed, tmp_path / "branch", progress=False, continue_from=tmp_path / "trunk")
    assert all(start >= annealed.turn for start, _ in annealed.reads)
    assert_identical(tmp_path / "branch", tmp_path / "whole")


def test_only_finished_weights_are_given_as_finished(tmp_path, unbroken):
    train(EVERY_FOURTH, toy_data(), tmp_path, progress=False, until=9)
    with pytest.raises(TrainError, match=r"has not finished.*step 9 of 12"):
        load_model(tmp_path, finished=True)
    with pytest.raises(TrainError, match="beyond until=3"):
        finish(tmp_path, until=3)
    finish(tmp_path)
    assert_same(load_model(tmp_path, finished=True, sharded=True), load_model(unbroken))
    flip_a_bit(tmp_path / FINAL / "arrays/model.head/c.0.0")
    with pytest.raises(TrainError, match=r"final-00000012 is damaged.*delete that checkpoint's folder"):
        load_model(tmp_path)
    with pytest.raises(TrainError, match="would end elsewhere"):
        finish(tmp_path / "branch", replace(CONFIG, steps=20), continue_from=tmp_path)
    shutil.rmtree(tmp_path / FINAL)
    finish(tmp_path)
    assert_same(load_model(tmp_path), load_model(unbroken))


def test_scoring_apart_repeats_the_runs_score_and_compiles_nothing(unbroken, caplog):
    with jax.log_compiles():
        score = evaluate(load_model(unbroken), toy_data().validation, compute_dtype="float32", mesh=CONFIG.mesh)
    assert [score.bits_per_byte] == logged(unbroken, "eval/macro_bpb")
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("step", [0, 8, 12])
def test_should_stop_saves_and_stops_off_the_main_thread(tmp_path, unbroken, step):
    steps = []
    options = {"callback": lambda record: steps.append(record["step"]), "should_stop": lambda: step in steps}
    with ThreadPoolExecutor() as pool, pytest.raises(Preempted, match=f"step {step}"):
        pool.submit(train, replace(CONFIG, eval_every=8), toy_data(), tmp_path, progress=False, **options).result()
    assert finish(tmp_path) == (None if step == 12 else step * CONFIG.batch_size)
    assert files(tmp_path / FINAL) == files(unbroken / FINAL)


@given(st.floats(1e-5, 100), st.integers(1, 256))
def test_calls_settle_at_a_length_that_lets_a_run_stop_and_that_wastes_little(step_seconds, most):
    pace = Pace(most)
    for _ in range(6):
        pace.observe(pace.steps, pace.steps * step_seconds)
    assert 1 <= pace.steps <= most
    assert pace.steps == 1 or pace.steps * step_seconds <= 10
    assert pace.steps == most or pace.steps * step_seconds > 1


def test_should_stop_leaves_the_signals_alone(tmp_path):
    handlers = {signal.getsignal(signal.SIGTERM)}
    finish(tmp_path, should_stop=lambda: handlers.add(signal.getsignal(signal.SIGTERM)))
    assert len(handlers) == 1


def test_sigterm_after_the_last_step_is_not_swallowed(tmp_path):
    before = signal.getsignal(signal.SIGTERM)

    def terminate(record):
        if "eval/macro_loss" in record:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Preempted):
        finish(tmp_path, callback=terminate)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_run_resumes_only_from_the_same_start(tmp_path):
    finish(tmp_path, initial_model=init_model(MODEL, seed=1), until=4)
    for other in (init_model(MODEL, seed=2), None):
        with pytest.raises(TrainError, match="started from initial_model"):
            finish(tmp_path, initial_model=other)
    assert finish(tmp_path, initial_model=init_model(MODEL, seed=1)) == 4 * CONFIG.batch_size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": replace(MODEL, mlp_dim=8)}, r"mlp_dim: 24 -> 8\)\. continue_from needs the same model"),
        ({"optimizer": Muon(0.1, 0.1)}, "another optimizer: the state of its AdamH does not fit this run's Muon"),
    ],
)
def test_continuing_from_a_run_that_does_not_fit_says_why(tmp_path, unbroken, changes, message):
    with pytest.raises(TrainError, match=message):
        finish(tmp_path, replace(CONFIG, **changes), continue_from=unbroken)


@pytest.mark.parametrize(
    ("harm", "message", "kept"),
    [
        (lambda lines: [*lines[:2], b"\0\0\n", b"[]\n", b'{"step": "x"}\n', *lines[3:]], "is damaged: 3 lines", 11),
        (lambda lines: lines[:3], "is cut short", 6),
        (None, "is missing", 4),
    ],
)
def test_damage_to_the_log_is_named_and_costs_only_the_log(tmp_path, unbroken, caplog, harm, message, kept):
    stop_at(8, tmp_path)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(b"".join(harm(log.read_bytes().splitlines(keepends=True)))) if harm else log.unlink()
    assert finish(tmp_path) == 8 * CONFIG.batch_size
    assert f"metrics.jsonl {message}" in caplog.text
    assert len(logged(tmp_path)) == kept
    assert files(tmp_path / FINAL) == files(unbroken / FINAL)


@pytest.mark.parametrize("text", [b'{"step": 1, "loss": 2.0}\n', b"my notes"])
def test_a_log_that_something_else_wrote_is_kept(tmp_path, caplog, text):
    (tmp_path / "metrics.jsonl").write_bytes(text)
    for until in (2, 4):
        finish(tmp_path, until=until)
    (kept,) = tmp_path.glob("metrics.*.jsonl")
    assert kept.read_bytes() == text and kept.name in caplog.text


def test_a_folder_that_cannot_be_written_is_refused_with_its_remedy(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(TrainError, match=r"Cannot use .*file.*may write to"):
        finish(tmp_path / "file")


def test_a_users_model_loads_only_with_its_own_config(tmp_path):
    config = SquaredRelu(**vars(MODEL))
    run = Run(config, batch_size=1, steps=1, rows_identity=str, code={"model": model_digest(config, 16)})
    with Checkpointer(tmp_path, CheckpointConfig(), run) as checkpoints:
        checkpoints.after_step(1, {"model": init_model(config)})
    assert_same(load_model(tmp_path, config=config), init_model(config))
    with pytest.raises(TrainError, match="a model of the class SquaredRelu"):
        load_model(tmp_path)
    with pytest.raises(TrainError, match="'SquaredRelu' -> 'ModelConfig'"):
        load_model(tmp_path, config=MODEL)


@pytest.mark.full
@pytest.mark.parametrize("optimizer", [MuonH(0.03, 0.02), Lion(0.01)])
def test_a_mixture_of_experts_resumes_to_the_same_bytes_and_logs_its_load(tmp_path, optimizer):
    config = replace(CONFIG, model=MoeConfig(**vars(MODEL), experts=4), optimizer=optimizer)
    finish(tmp_path / "whole", config)
    finish(tmp_path / "halves", config, until=5)
    finish(tmp_path / "halves", config)
    assert files(tmp_path / "halves" / FINAL) == files(tmp_path / "whole" / FINAL)
    assert load_model(tmp_path / "halves").config == config.model
    loads = logged(tmp_path / "halves", "moe/load/max")
    assert len(loads) == 12 and 1 <= min(loads) <= max(loads) <= 2


def test_the_stored_example_of_version_1_still_resumes(tmp_path):
    """It was saved at step 8 of CONFIG. Never regenerate it: users hold checkpoints like it."""
    shutil.unpack_archive(Path(__file__).parent / "stored/checkpoint-v1.zip", tmp_path / "checkpoints/step-00000008")
    np.testing.assert_allclose(
        np.asarray(load_model(tmp_path).head)[-1, :3], [-0.435879, -0.132435, -0.084797], atol=1e-6
    )
    assert finish(tmp_path) == 8 * CONFIG.batch_size
    np.testing.assert_allclose(logged(tmp_path), [2.3578, 2.1671, 2.2400, 1.7847], atol=1e-3)


@pytest.mark.full
def test_a_nan_at_step_5_loses_no_good_checkpoint(tmp_path):
    """The loss and gradient of step 5 are finite. Only the state after it is not."""
    optimizer = optax.sgd(lambda count: jnp.where(count == 4, jnp.nan, 0.1))
    with pytest.raises(Diverged, match="step 5"):
        finish(tmp_path, replace(CONFIG, optimizer=optimizer, checkpoints=CheckpointConfig(every_steps=1, keep=2)))
    assert names(tmp_path) == ["step-00000003", "step-00000004"]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(load_model(tmp_path)))


def start(*arguments):
    command = [sys.executable, Path(__file__).with_name("signalled_run.py"), *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.full
def test_a_run_killed_while_it_saves_resumes_to_the_same_bytes(tmp_path, unbroken):
    if jax.default_backend() != "cpu":
        pytest.skip("the killed process runs on a CPU")
    process = start(tmp_path, "SIGKILL")
    process.communicate("7\n")
    assert process.returncode == -signal.SIGKILL
    assert finish(tmp_path) // CONFIG.batch_size in (5, 6)
    assert_identical(tmp_path, unbroken)


@pytest.mark.full
def test_a_run_moves_from_one_device_to_two_hosts_to_another_mesh(tmp_path, unbroken):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"

    def run_both(signalled_step):
        for host in hosts:
            print(signalled_step, file=host.stdin, flush=True)
        for host in hosts:
            assert any(f"SIGTERM after saving step {signalled_step}." in line for line in host.stdout)

    run = tmp_path / "run"
    stop_at(4, run)
    with start(run, "SIGTERM", coordinator, 0) as first, start(run, "SIGTERM", coordinator, 1) as second:
        hosts = first, second
        run_both(6)
        assert names(run) == ["step-00000005", "step-00000006"]
        # Only the second host reads this chunk, and both must fall back.
        flip_a_bit(run / "checkpoints/step-00000006/arrays/model.embedding/c.0.1")
        run_both(8)
        assert names(run) == ["step-00000007", "step-00000008"]
        first.stdin.close()  # They leave together.
    assert (first.returncode, second.returncode) == (0, 0)

    mesh = MeshConfig(data=1, fsdp=4, tensor=2) if jax.device_count() == 8 else CONFIG.mesh
    data = toy_data(validation={})
    train(replace(CONFIG, mesh=mesh), data, run, progress=False)
    assert min(data.reads)[0] == 8 * CONFIG.batch_size
    # Meshes differ in their rounding, which Adam then amplifies. Another batch would be off by several percent.
    np.testing.assert_allclose(logged(run), logged(unbroken), rtol=5e-3)
