"""check_hardware passes sound hardware, and names what is wrong with the rest."""

from dataclasses import replace

import jax
import pytest
from marin_train import MeshConfig, MoeConfig, check_hardware
from marin_train._check import speed
from marin_train._kernels.choice import Kernel
from marin_train._kernels.references import reference_attention
from marin_train._training import kernel_checks
from marin_train._training.plan import make_plan
from toy_data import CONFIG, MODEL


@pytest.mark.full
def test_sound_hardware_has_no_problem_and_nothing_is_left(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    report = check_hardware(replace(CONFIG, peak_flops=1e12), 16, tmp_path)
    assert report.problems == report.warnings == ()
    assert (report.platform, report.devices, report.hosts) == (jax.default_backend(), jax.device_count(), 1)
    assert [kernel.name for kernel in report.kernels[:2]] == ["attention", "cross_entropy"]
    assert all(0 < kernel.gradient_error < kernel.tolerance for kernel in report.kernels)
    assert report.flops_per_device == report.tokens_per_second * MODEL.flops_per_token(16)
    assert report.mfu == pytest.approx(report.flops_per_device / 1e10)
    assert report.store_seconds > 0
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.full
def test_a_wrong_gradient_and_a_store_that_cannot_be_written_are_both_named(tmp_path, monkeypatch):
    def attention(q, k, v, segment_ids):
        return reference_attention(q, jax.lax.stop_gradient(k), v, segment_ids)

    monkeypatch.setattr(kernel_checks, "choose_attention", lambda *_: Kernel("faulty", attention, "It is slow."))
    (tmp_path / "file").write_text("")
    report = check_hardware(CONFIG, 16, tmp_path / "file")
    assert report.kernels[0].value_error < 1e-6 and report.store_seconds is None
    assert report.warnings == ("It is slow.",)
    wrong, store = report.problems
    assert "attention kernel" in wrong and "compute_dtype" in wrong
    assert str(tmp_path / "file") in store and "may write to" in store


def test_a_run_with_no_mesh_is_a_problem(tmp_path):
    (problem,) = check_hardware(replace(CONFIG, mesh=MeshConfig(data=3)), 16, tmp_path).problems
    assert "No mesh" in problem


@pytest.mark.full
def test_a_long_step_is_timed_on_fewer_microbatches_of_the_same_size():
    plan = make_plan(replace(CONFIG, batch_size=2**24), 16, jax.devices("cpu"))
    short = speed.shortened(plan)
    assert short.batch_size < plan.batch_size and short.batch_size % plan.microbatch_rows == 0
    assert (short.compute, short.microbatch_rows) == (plan.compute, plan.microbatch_rows)


@pytest.mark.full
def test_a_mixture_of_experts_in_bfloat16_on_a_mesh(tmp_path):
    model = MoeConfig(**vars(MODEL), experts=4)
    report = check_hardware(
        replace(CONFIG, model=model, compute_dtype="bfloat16", mesh=MeshConfig(2, 2, 2)), 16, tmp_path
    )
    assert report.problems == ()
    assert "experts" in [kernel.name for kernel in report.kernels]
