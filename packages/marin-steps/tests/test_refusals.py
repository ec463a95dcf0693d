"""What is refused before any step runs."""

import math
import os

import fsspec
import pytest
from marin_steps import ArtifactStep, Resources, StepError, StepRunner
from toys import output, text_step, write, write_noise


def test_two_recipes_under_one_name_are_both_built_or_refused(runner):
    def scaled(factor):
        return ArtifactStep("twin", "1", lambda config: config * factor["by"], lambda ctx: 2)

    one, two = text_step("same", text="1"), text_step("same", text="2")
    runner.run([one, two, text_step("same", text="1")])
    assert (output(one, runner), output(two, runner)) == ("1", "2")
    for twins in [scaled({"by": 2}), scaled({"by": 3})], [text_step("twin"), text_step("twin", run=write_noise)]:
        with pytest.raises(StepError, match="Two steps are called twin@1"):
            runner.run([text_step("left", twins[0]), text_step("right", twins[1])])
    with pytest.raises(StepError, match="adopts both"):
        runner.run([ArtifactStep.adopt("raw", "1", "a"), ArtifactStep.adopt("raw", "1", "b")])
    assert len(runner.run([scaled({"by": 2}), scaled({"by": 2})]).built) == 1
    assert runner.plan([scaled({"by": 3})])[0].reasons == ("code changed: run.factor",)


def test_missing_hardware_fails_before_anything_runs(runner):
    big = text_step("big", text_step("a"), resources=Resources(tpu_chips=4, hosts=16, accelerator="v4-128"))
    with pytest.raises(StepError, match=r"big@1: 1 CPU, 4 TPU chips on each of 16 hosts \(v4-128\) needed.*Ray"):
        runner.run([big])
    with pytest.raises(StepError, match="99 GPUs needed, but this machine has only"):
        runner.run([text_step("gpu", resources=Resources(gpus=99))])
    assert not os.path.exists(runner.prefix)


def test_missing_hardware_and_missing_data_are_named_together_and_nothing_is_written(runner, tmp_path):
    write(f"{tmp_path}/here.txt", "here")
    sources = [ArtifactStep.adopt(name, "1", tmp_path / name) for name in ("here.txt", "wiki", "books")]
    train = text_step("train", text_step("tokens", *sources), resources=Resources(tpu_chips=4, hosts=2))
    with pytest.raises(StepError) as caught:
        runner.run([text_step("easy"), train])
    assert str(caught.value).splitlines() == [
        "Nothing was run, because hardware and data are missing:",
        "  train@1: 1 CPU, 4 TPU chips on each of 2 hosts needed, but this is one machine, and several hosts need the "
        "Ray or Slurm backend.",
        f"  wiki@1 adopts {tmp_path}/wiki, which is missing or holds no files.",
        f"  books@1 adopts {tmp_path}/books, which is missing or holds no files.",
    ]
    assert not os.path.exists(runner.prefix)


def test_check_refuses_what_run_would_and_builds_nothing(runner):
    runner.check([text_step("easy")])
    with pytest.raises(StepError, match="99 GPUs needed"):
        runner.check([text_step("easy"), text_step("hard", resources=Resources(gpus=99))])
    assert not os.path.exists(runner.prefix)


def test_hardware_is_not_needed_for_what_is_cached(runner):
    runner.run([text_step("a")])
    assert not runner.run([text_step("a", resources=Resources(gpus=99))]).built


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: StepRunner(on_stale="ignore"),
        lambda: StepRunner(backend="ray"),
        lambda: StepRunner("nosuchscheme://x"),
        lambda: StepRunner(__file__).run([text_step("a")]),
        lambda: StepRunner("unused").run(["a"]),
        lambda: StepRunner("unused").result(text_step("a")),
        lambda: Resources(cpus=0),
        lambda: text_step("a", cost=math.nan),
        lambda: text_step("a", affinity=[]),
        lambda: text_step("a", "a/path").lower(),
    ],
)
def test_mistakes_are_step_errors(mistake):
    with pytest.raises(StepError):
        mistake()


def test_a_missing_extra_is_named(monkeypatch):
    def missing(*args, **kwargs):
        raise ImportError("Install gcsfs")

    monkeypatch.setattr(fsspec.core, "url_to_fs", missing)
    with pytest.raises(StepError, match=r'pip install "./packages/marin-steps\[gcs\]"'):
        StepRunner("gs://bucket/store")
