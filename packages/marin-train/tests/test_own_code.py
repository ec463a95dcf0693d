"""Two classes of one name never share a checkpoint, and a change that computes the same is no edit."""

import sys
import types
from dataclasses import replace

import cloudpickle
import pytest
from marin_train import AdamH, CheckpointConfig, MoeConfig, Muon, TrainError, init_model, load_model, train
from marin_train._checkpoint import run as recorded_run
from marin_train._checkpoint.checkpointer import Checkpointer
from marin_train._checkpoint.code import code_digest
from marin_train._checkpoint.run import Run
from toy_data import CONFIG, MODEL, toy_data

IDEAS = """
from dataclasses import dataclass
from functools import partial
import jax
import optax
from marin_train import ModelConfig

FLOOR = 0.25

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
        return optax.chain(optax.lion(self.learning_rate, b1=0.9, mask=decayed), self.finish())

@dataclass(frozen=True)
class Wide(ModelConfig):
    def mlp(self, x, weights, ops):
        return 2 * super().mlp(x, weights, ops)
"""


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
        ("b1=0.9", "b2=0.9"),
        ('role == "matrix"', 'role != "matrix"'),
        ('if role not in {"a", "b"}', 'if role in {"a", "b"}'),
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


def test_a_branch_differs_from_its_opposite_and_a_handler_counts():
    def digest(test="x", handled="1"):
        scope = {"__name__": "__main__"}
        exec(f"def f(x):\n try:\n  if {test}: x()\n except KeyError:\n  x = {handled}\n while True: pass", scope)
        return code_digest(scope["f"])

    assert len({*map(digest, ["x", "not x", "x is None", "x is not None"]), digest(handled="2")}) == 5


def test_a_class_that_was_sent_to_a_worker_is_the_same(ideas):
    module = ideas()
    values = module.Lion(0.1), module.Wide(**vars(MODEL)), AdamH(0.1, 0.1, schedule=module.Linear())
    before = list(map(code_digest, values))
    del sys.modules["ideas"]
    assert list(map(code_digest, cloudpickle.loads(cloudpickle.dumps(values)))) == before
    assert all(before)


def test_our_own_classes_have_no_digest_so_an_upgrade_resumes():
    assert set(map(code_digest, [MODEL, MoeConfig(**vars(MODEL)), AdamH(0.1, 0.1), Muon(0.1, 0.1)])) == {None}


def test_another_model_of_the_same_name_loads_only_when_that_is_asked_for(tmp_path, ideas, caplog, monkeypatch):
    ours, other = (ideas("2 * super()", f"{n} * super()").Wide(**vars(MODEL)) for n in (2, 3))
    run = Run(ours, batch_size=1, steps=1, rows_identity=str, code={"model": code_digest(ours)})
    with Checkpointer(tmp_path, CheckpointConfig(), run) as checkpoints:
        checkpoints.after_step(1, {"model": init_model(ours)})
    assert load_model(tmp_path, config=ours).config == ours and not caplog.text
    with pytest.raises(TrainError, match=r"other code for the model.*accept_edits=True"):
        load_model(tmp_path, config=other)
    assert load_model(tmp_path, config=other, accept_edits=True).config == other
    monkeypatch.setattr(recorded_run, "PYTHON", "cpython-399")
    load_model(tmp_path, config=other)
    assert "an edit to the model would go unnoticed" in caplog.text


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
