"""Two classes of one name never share a checkpoint, and a change that computes the same is no edit."""

import shutil
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import optax
import pytest
from marin_train import (
    AdamH,
    CheckpointConfig,
    MeshConfig,
    MoeConfig,
    Muon,
    TrainError,
    init_model,
    load_model,
    resumable_step,
    train,
)
from marin_train._checkpoint import run as recorded_run
from marin_train._checkpoint.checkpointer import Checkpointer
from marin_train._checkpoint.run import Run
from marin_train._model.digest import model_digest
from marin_train._optim.protocol import optimizer_digest, rule_of, transformation
from plain_decoder import assert_close
from toy_data import CONFIG, MODEL, toy_data

IDEAS = """
from dataclasses import dataclass
from functools import partial
import jax
import numpy as np
import optax
from marin_train import ModelConfig

FLOOR = 0.25
SETTINGS = {"b2": 0.99}
GAINS = np.ones(16)

def share(step, steps):
    return 1 - (1 - FLOOR) * step / steps

@dataclass(frozen=True)
class Linear:
    def __call__(self, step, steps):
        return share(step, steps)

@dataclass(frozen=True)
class Lion:
    learning_rate: float
    schedule: Linear = Linear()
    finish: object = partial(optax.clip, max_delta=1.0)

    def transformation(self, roles):
        decayed = {name: role == "matrix" for name, role in roles.items() if role not in {"a", "b"}}
        return optax.chain(optax.lion(self.learning_rate, b1=0.9, b2=SETTINGS["b2"], mask=decayed), self.finish())

@dataclass(frozen=True)
class Wide(ModelConfig):
    def mlp(self, x, weights, ops):
        return 2 * super().mlp(x, weights, ops) * GAINS
"""


def code_digest(optimizer):
    return optimizer_digest(optimizer, rule_of(optimizer, replace(MODEL, num_layers=1)), steps=12)


@pytest.fixture
def ideas(monkeypatch):
    def load(old="", new="", name="ideas"):
        assert old in IDEAS
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(IDEAS.replace(old, new), vars(module))
        return module

    return load


@pytest.mark.parametrize(
    "edit",
    [
        ("optax.lion", "optax.adamw"),
        ("b1=0.9", "b1=0.8"),
        ('"b2": 0.99', '"b2": 0.98'),
        ('role == "matrix"', 'role != "matrix"'),
        ('role == "matrix"', 'role in {"matrix", "head"}'),
        ("FLOOR = 0.25", "FLOOR = 0.5"),
        ("return 1 - (", "return 1 + ("),
        ("max_delta=1.0", "max_delta=2.0"),
        ("    def transformation", "    stacked = True\n    def transformation"),
    ],
)
def test_an_edit_to_anything_that_the_class_uses_changes_its_digest(ideas, edit):
    assert code_digest(ideas(*edit).Lion(0.1)) != code_digest(ideas().Lion(0.1))


@pytest.mark.parametrize(
    "edit",
    [
        ("roles):\n", 'roles):\n        """Why."""\n\n        # How.\n'),
        (" for name, role in roles.items() if", "\n for name, role in roles.items()\n if"),
        ("return 2 * super()", "return 3 * super()"),
        ("learning_rate: float", "learning_rate: float = 0.5"),
    ],
)
def test_comments_layout_other_classes_and_the_files_name_do_not(ideas, edit):
    assert code_digest(ideas(*edit, name="renamed").Lion(0.2)) == code_digest(ideas().Lion(0.1)) is not None


@pytest.mark.parametrize(
    "edit",
    [
        ("np.ones(16)", "np.r_[np.ones(15), 2]"),
        ("super().mlp(x,", "super().mlp(jax.lax.stop_gradient(x),"),
        ("        return 2 * super()", "        ops.penalize(x[..., 0])\n        return 2 * super()"),
    ],
)
def test_a_models_arrays_gradient_and_penalties_count(ideas, edit):
    assert model_digest(ideas(*edit).Wide(**vars(MODEL)), 16) != model_digest(ideas().Wide(**vars(MODEL)), 16)


@pytest.mark.full
def test_a_class_that_was_sent_to_another_process_is_the_same(ideas):
    module = ideas()
    model, optimizer = module.Wide(**vars(MODEL)), module.Lion(0.1)
    del sys.modules["ideas"]
    program = (
        "import pickle, sys; from test_own_code import *; model, optimizer = pickle.load(sys.stdin.buffer); "
        "print(model_digest(model, 16), code_digest(optimizer), code_digest(optax.contrib.muon(0.1)))"
    )
    sent = cloudpickle.dumps((model, optimizer))
    printed = subprocess.check_output([sys.executable, "-c", program], input=sent, cwd=Path(__file__).parent)
    here = [model_digest(model, 16), code_digest(optimizer), code_digest(optax.contrib.muon(0.1))]
    assert printed.decode().split() == here


def test_built_in_classes_have_no_digest_so_an_upgrade_resumes(ideas):
    assert model_digest(MODEL, 16) is model_digest(MoeConfig(**vars(MODEL)), 16) is None
    assert code_digest(AdamH(0.1, 0.1)) is code_digest(Muon(0.1, 0.1)) is None
    assert code_digest(AdamH(0.1, 0.1, schedule=ideas().Linear())) is not None


def test_every_setting_of_a_bare_optax_optimizer_counts():
    def made():
        schedules = [optax.cosine_decay_schedule(0.1, steps) for steps in (1000, 1001)]
        return [optax.sgd(0.1), optax.sgd(0.1, momentum=0.9), *map(optax.sgd, [0.2, *schedules])]

    digests = list(map(code_digest, made()))
    assert len(set(digests)) == 5
    assert digests == list(map(code_digest, made()))


def test_a_bare_optax_optimizer_gets_each_layers_and_each_experts_own_weights():
    config, seen = MoeConfig(**vars(MODEL), experts=3), []
    rule_of(optax.stateless(lambda grads, weights: seen.append(weights.layers) or grads), config)
    assert [norm.shape for norm in seen[0].mlp_norm] == [(16,)] * 2
    assert [[matrix.shape for matrix in layer] for layer in seen[0].up] == [[(16, 12)] * 3] * 2
    model = jax.tree.map(np.asarray, init_model(config))
    identity = transformation(rule_of(optax.identity(), config), {}, model)
    assert_close(jax.jit(identity.update)(model, (), model)[0], model, 0)


def test_another_model_of_the_same_name_loads_only_when_that_is_asked_for(tmp_path, ideas, caplog, monkeypatch):
    ours, other = (ideas("2 * super()", f"{n} * super()").Wide(**vars(MODEL)) for n in (2, 3))
    run = Run(ours, batch_size=1, steps=1, rows_identity=str, code={"model": model_digest(ours, 16)})
    with Checkpointer(tmp_path, CheckpointConfig(), run) as checkpoints:
        checkpoints.after_step(1, {"model": init_model(ours)})
    assert load_model(tmp_path, config=ours).config == ours and not caplog.text
    with pytest.raises(TrainError, match=r"other code for the model.*accept_edits=True"):
        load_model(tmp_path, config=other)
    assert load_model(tmp_path, config=other, accept_edits=True).config == other
    monkeypatch.setattr(recorded_run, "LIBRARIES", "JAX 9")
    assert load_model(tmp_path, config=ours).config == ours
    with pytest.raises(TrainError, match="to JAX 9 may be the only cause"):
        load_model(tmp_path, config=other)


@pytest.mark.full
def test_another_optimizer_of_the_same_name_does_not_resume_a_run(tmp_path, ideas):
    ours, other = (replace(CONFIG, optimizer=ideas("b1=0.9", f"b1={b1}").Lion(0.01)) for b1 in (0.9, 0.5))
    data = toy_data(validation={})
    train(ours, data, tmp_path, progress=False, until=3)
    with pytest.raises(TrainError, match="other code for the optimizer"):
        train(other, data, tmp_path, progress=False)
    train(ours, data, tmp_path, progress=False, until=6)
    train(other, data, tmp_path, progress=False, accept_edits=True)
    assert [start for start, _ in data.reads] == [0, 3 * CONFIG.batch_size, 6 * CONFIG.batch_size]


@pytest.mark.full
def test_a_value_that_changes_within_a_process_is_refused_and_then_used(tmp_path, ideas):
    module, data = ideas(), toy_data(validation={})
    config = replace(CONFIG, optimizer=module.Lion(0.01))
    first = train(config, data, tmp_path / "first", progress=False).model
    module.SETTINGS["b2"] = 0.5
    with pytest.raises(TrainError, match="other code for the optimizer"):
        train(config, data, tmp_path / "first", progress=False)
    assert not np.array_equal(train(config, data, tmp_path / "second", progress=False).model.head, first.head)


@pytest.mark.full
def test_a_bare_optax_run_with_stacked_state_resumes_and_then_keeps_its_settings(tmp_path, caplog):
    """Release 3aafdf7 saved it, at step 4. Never regenerate it: users hold checkpoints like it."""
    config, data = replace(CONFIG, optimizer=optax.adam(0.01)), toy_data(validation={})
    whole = train(config, data, tmp_path / "whole", progress=False).model
    shutil.unpack_archive(Path(__file__).parent / "stored/bare-optax-3aafdf7.tar.xz", tmp_path / "old", filter="data")
    assert resumable_step(config, data, tmp_path / "old") == 4
    data.reads.clear()
    sharded = replace(config, mesh=MeshConfig(1, min(2, jax.device_count()), 1))
    assert_close(train(sharded, data, tmp_path / "old", progress=False).model, whole, 1e-3)
    assert min(data.reads)[0] == 4 * CONFIG.batch_size and "from an earlier release" in caplog.text
    faster = replace(config, optimizer=optax.adam(0.1))
    assert resumable_step(faster, data, tmp_path / "old") == 0
    with pytest.raises(TrainError, match=r"other values.*continue_from"):
        train(faster, data, tmp_path / "old", progress=False)
