"""Results that serve without their files."""

import shutil

import pytest
from marin_steps import ArtifactStep, StepError, StepRunner, step
from toys import names, text_step, write


def train(config):
    write(f"{config['out']}/out.txt", f"weights at {config['rate']}")
    return {"loss": config["rate"] * 2}


def run_step(rate=1):
    return ArtifactStep("run", "1", train, lambda ctx: {"out": ctx.output_path, "rate": rate})


def loss_of(run):
    return ArtifactStep("loss", "1", str, lambda ctx: ctx.resolved(run)["loss"])


def test_a_result_serves_without_the_files_until_a_step_needs_them(any_prefix):
    runner, run = StepRunner(any_prefix, on_stale="error"), run_step()
    runner.run([run])
    runner._store.files.remove(f"{run.path(any_prefix)}/out.txt")
    assert runner.result(run)["loss"] == 2
    assert [entry.state for entry in runner.plan([run.result_only()])] == ["cached"]
    assert [entry.state for entry in runner.plan([run])] == ["build"]
    summary = runner.run([run.result_only(), loss_of(run), run_step(2).result_only()])
    assert (names(summary.built), names(summary.cached)) == (["loss", "run"], ["run"])
    assert names(runner.run([run.result_only(), text_step("export", run)]).built) == ["export", "run"]


def write_and_name(output_path):
    write(f"{output_path}/out.txt", "text")
    return {"url": f"file://{output_path}/out.txt"}


@pytest.mark.parametrize("source", [text_step("source"), step(write_and_name, name="source")()])
def test_a_result_that_points_at_its_files_needs_them(runner, source):
    runner.run([source])
    shutil.rmtree(source.path(runner.prefix))
    with pytest.raises(StepError, match="is missing"):
        runner.result(source)
    assert names(runner.run([step(lambda given: 1, name="user")(source)]).built) == ["source", "user"]


def test_a_path_that_is_asked_for_too_late_is_refused(runner):
    run = run_step()
    late = ArtifactStep("late", "1", str, lambda ctx: (ctx.resolved if ctx.is_fingerprint else ctx.artifact_path)(run))
    runner.run([run])
    shutil.rmtree(run.path(runner.prefix))
    with pytest.raises(StepError, match="asked for the path of run@1 only in its second phase"):
        runner.run([late])
