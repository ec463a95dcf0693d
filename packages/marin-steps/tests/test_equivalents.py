"""Results that serve without their files, and finished steps that stand for others."""

import shutil
from pathlib import Path

import pytest
from marin_steps import ArtifactStep, StepError, StepRunner, step
from marin_steps._store.records import Store
from toys import names, output, text_step, write, write_noise


def train(config):
    write(f"{config['out']}/out.txt", f"weights at {config['rate']}")
    return {"loss": config["rate"] * 2, "scored": len(config["scored_on"])}


def run_step(rate=1, text=None, scored_on=(), run=train):
    def build_config(ctx):
        paths = [ctx.artifact_path(each) for each in scored_on]
        return {"out": ctx.output_path, "rate": rate, "text": text and ctx.artifact_path(text), "scored_on": paths}

    return ArtifactStep("run", "1", run, build_config)


def unscored(config):
    config["mapping"] = [pair for pair in config["mapping"] if pair[0] != "scored_on"]
    return config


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


def test_an_equivalent_step_is_served_under_its_own_fingerprint(runner):
    text = text_step("text")
    old, new = run_step(1, text, [text_step("a")]), run_step(1, text, [text_step("b"), text_step("c")])
    assert runner.equivalent(new, unscored) is new
    runner.run([old, loss_of(old)])
    found = runner.equivalent(new, unscored)
    assert (found, found.path(runner.prefix)) == (old, old.path(runner.prefix))
    assert found.canonical_config() == old.canonical_config()
    summary = runner.run([found, loss_of(found), text_step("export", found)])
    assert (names(summary.built), summary.stale) == (["export"], ())
    assert output(text_step("export", found), runner) == "weights at 1export"
    for other in run_step(2, text), run_step(1, text_step("other")), old:
        assert runner.equivalent(other, unscored) is other


def test_an_equivalent_step_is_stale_by_its_code_and_by_the_inputs_that_it_shares(runner):
    text, held_out = text_step("text", run=write_noise), text_step("held-out", run=write_noise)
    runner.run([run_step(1, text, [held_out])])
    found = runner.equivalent(run_step(1, text), unscored)
    assert not runner.run([found], rebuild=[held_out]).stale
    edited = runner.equivalent(run_step(1, text, run=lambda config: train(config)), unscored)
    assert names(runner.run([edited]).stale) == ["run"]
    assert names(runner.run([found], rebuild=[text]).stale) == ["run"]
    assert names(StepRunner(runner.prefix, on_stale="rebuild").run([found]).built) == ["run"]
    assert not runner.run([found]).stale


def test_a_damaged_equivalent_is_built_with_todays_config_and_the_old_step_is_told(runner):
    old = run_step(scored_on=[text_step("a")])
    runner.run([old])
    Path(old.path(runner.prefix), "out.txt").write_text("cut")
    found = runner.equivalent(run_step(), unscored)
    assert names(runner.run([found]).built) == ["run"]
    assert (output(found, runner), runner.result(found)["scored"]) == ("weights at 1", 0)
    assert StepRunner(runner.prefix).equivalent(run_step(), unscored) == old
    assert "equivalent step" in runner.run([old]).stale[0].reasons[0]
    StepRunner(runner.prefix, on_stale="rebuild").run([old])
    assert runner.result(old)["scored"] == 1


def test_finding_many_equivalents_reads_each_record_once(runner, monkeypatch):
    runner.run([run_step(rate, scored_on=[text_step("a")]) for rate in range(20)])
    reads, find = [], Store.find
    monkeypatch.setattr(Store, "find", lambda self, key: reads.append(key) or find(self, key))
    assert all(runner.equivalent(run_step(rate), unscored) != run_step(rate) for rate in range(20))
    assert len(reads) == 20
