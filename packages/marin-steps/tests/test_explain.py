"""Why a step is not in the store."""

from dataclasses import dataclass

from marin_steps import ArtifactStep
from toys import reasons, text_step


@dataclass(frozen=True)
class Mix:
    weights: dict
    rate: float = 0.1
    layers: tuple = (1, 2)


def nothing(config):
    return None


def mix(config, *inputs, version="1"):
    return ArtifactStep("mix", version, nothing, lambda ctx: ([ctx.artifact_path(each) for each in inputs], config)[1])


def test_a_miss_is_explained_against_the_nearest_record(runner):
    near = Mix({"wiki": 0.7, "code": 0.3})
    runner.run([mix(near)])
    runner.run([mix(Mix({"books": index}, rate=index + 1.0)) for index in range(40)])
    assert reasons(runner, mix(Mix({"wiki": 0.6, "code": 0.3}))) == ("weights.wiki: 0.7 -> 0.6",)
    assert reasons(runner, mix(near, version="2")) == ("step version: 1 -> 2",)
    assert reasons(runner, mix(Mix(near.weights, layers=[1, 2]))) == ("type of layers: tuple -> list",)
    assert reasons(runner, mix(Mix({"wiki": 0.7, "a b": 0.3}))) == (
        "weights.code: 0.3 -> (absent)",
        "weights['a b']: (absent) -> 0.3",
    )
    assert reasons(runner, mix(near, text_step("a"))) == (f"now reads {text_step('a')._key}",)


def test_a_changed_input_is_named_once(runner):
    old, new = text_step("a", text="old"), text_step("a", text="new")
    runner.run([text_step("b", old)])
    assert [entry.reasons for entry in runner.plan([text_step("b", new)])] == [
        ("text: 'old' -> 'new'",),
        (f"inputs[0]: {old._key} -> {new._key}",),
    ]
