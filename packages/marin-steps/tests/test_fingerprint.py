import dataclasses
import enum
import hashlib
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_steps import ArtifactStep, Resources, StepError, StepRunner
from toys import finish, start_python, text_step


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    ONE = 1


class Pair(NamedTuple):
    a: int
    b: int


@dataclass(frozen=True)
class Box:
    item: object


def of(config, name="s", version="1", **options):
    return ArtifactStep(name, version, print, lambda ctx: config, **options).fingerprint()


def golden():
    raw = ArtifactStep.adopt("raw/wiki", "2026.01", "anywhere")
    mixed = {
        "set": {"b", "a", "c", 1, 2.5},
        "box": Box((Colour.RED, Pair(1, 2), None, True, b"\x00", PurePosixPath("a/b"), math.inf, -0.0, "é")),
        frozenset({"x", "y"}): [1e-7, 10**20],
    }
    return ArtifactStep(
        "tokens/wiki", "1", print, lambda ctx: [ctx.artifact_path(raw), ctx.output_path, ctx.resolved(raw).n * 2, mixed]
    )


GOLDEN = "7738a5d08734e474faa130ba624a765cf95917f41d975e0aae36ad9c20602220"


def test_golden_fingerprint():
    assert golden().fingerprint() == GOLDEN


@pytest.mark.parametrize("seed", ["1", "2"])
def test_other_hash_seeds_folders_and_prefixes_give_the_same_fingerprint(tmp_path, seed):
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import test_fingerprint as t"
    process = start_python(
        tmp_path, "-c", f"{code}; print(t.golden().fingerprint())", PYTHONHASHSEED=seed, MARIN_PREFIX=seed
    )
    assert finish(process) == GOLDEN


def test_the_fingerprint_is_the_documented_hash():
    text = '{"config":{"mapping":[["a",1],["b",{"tuple":[0.5]}]]},"dependencies":[],"step":"s@1"}'
    assert of({"b": (0.5,), "a": 1}) == hashlib.sha256(text.encode()).hexdigest()


scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, -0.0, 1.0, math.nan, "", "1", b"1"])
keys = st.text("ab", max_size=2) | st.integers(2, 5)
values = st.recursive(
    scalars | st.sampled_from(Colour),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
        | st.frozensets(keys, max_size=3)
        | st.builds(Box, inner)
    ),
    max_leaves=6,
)


def shuffled(value, random):
    if isinstance(value, dict):
        return {key: shuffled(value[key], random) for key in random.sample(list(value), len(value))}
    if isinstance(value, frozenset):
        return frozenset(random.sample(sorted(value, key=repr), len(value)))
    if isinstance(value, list | tuple):
        return type(value)(shuffled(item, random) for item in value)
    return Box(shuffled(value.item, random)) if isinstance(value, Box) else value


def meaning(value):
    if isinstance(value, dict):
        return "dict", frozenset((meaning(key), meaning(item)) for key, item in value.items())
    if isinstance(value, list | tuple | frozenset):
        return type(value), (frozenset if isinstance(value, frozenset) else tuple)(map(meaning, value))
    return ("box", meaning(value.item)) if isinstance(value, Box) else repr(value)


@given(st.dictionaries(keys, values, min_size=2), st.randoms(use_true_random=True))
def test_order_of_mappings_and_sets_is_irrelevant(value, random):
    assert of(shuffled(value, random)) == of(value)


@given(st.lists(values, min_size=8, max_size=20))
def test_fingerprints_are_equal_exactly_when_values_and_types_are(configs):
    pairs = {(of(config), meaning(config)) for config in configs}
    assert len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs})


def test_lookalikes_differ():
    configs = [1, 1.0, True, "1", b"1", Level.ONE, [1], (1,), {1}, {1: 1}, Box(1), {"item": 1}, Path("1"), range(1, 2)]
    configs += [(1, 2), Pair(1, 2), {"tuple": [1]}, [], (), {}, set(), None, "", math.nan, "nan", math.inf, 0.0, -0.0]
    assert len(set(map(of, configs))) == len(configs)


def test_a_dataclass_counts_by_bare_name_and_fields():
    assert of(dataclasses.make_dataclass("Box", ["item"])(1)) == of(Box(1))
    assert of(dataclasses.make_dataclass("Crate", ["item"])(1)) != of(Box(1))


def test_field_rules():
    later = dataclasses.make_dataclass(
        "Box",
        [
            "item",
            ("threads", object, field(default=1, metadata={"fingerprint": "never"})),
            ("scale", object, field(default=1, metadata={"fingerprint": "unless_default"})),
            ("tags", object, field(default_factory=list, metadata={"fingerprint": "unless_default"})),
        ],
    )
    assert of(later(1, threads=object())) == of(Box(1))
    assert len({of(Box(1)), of(later(1, scale=2)), of(later(1, scale=1.0)), of(later(1, tags=["a"]))}) == 4


@pytest.mark.parametrize(
    ("rule", "message"), [("nevr", "config.x has the fingerprint rule"), ("unless_default", "no default")]
)
def test_a_mistaken_rule_is_an_error(rule, message):
    with pytest.raises(StepError, match=message):
        of(dataclasses.make_dataclass("C", [("x", int, field(metadata={"fingerprint": rule}))])(1))


def test_an_unknown_type_is_an_error_that_names_the_field():
    with pytest.raises(StepError, match=r"s@1: config.item\['hooks'\]\[1\] has the type function"):
        of(Box({"hooks": [1, lambda: 0]}))
    with pytest.raises(StepError, match=r"config.item is the step a@1. Use ctx.artifact_path"):
        of(Box(text_step("a")))
    loop = []
    loop.append(loop)
    with pytest.raises(StepError, match="contains itself"):
        of(loop)


def test_numpy_scalars_count_as_the_numbers_they_hold():
    np = pytest.importorskip("numpy")
    assert of([np.int64(3), np.float64(0.5), np.bool_(True)]) == of([3, 0.5, True])
    with pytest.raises(StepError, match="ndarray"):
        of(np.zeros(2))


def test_execution_choices_and_locations_stay_out():
    options = {"resources": Resources(8, 1, 4, 2, "v4-16"), "cost": 9, "affinity": "x", "resumable": True}
    assert of(1, volatile=["logs"], **options) == of(1)
    assert ArtifactStep.adopt("a", "1", "here") == ArtifactStep.adopt("a", "1", "gs://there/x")
    assert len({of(1), of(1, name="t"), of(1, version="2")}) == 3


def test_every_dependency_counts_even_if_the_config_drops_it():
    def asking(*dependencies):
        return ArtifactStep("s", "1", print, lambda ctx: [ctx.artifact_path(each) for each in dependencies] and None)

    a, b = text_step("a"), text_step("b")
    assert asking(a, b) == asking(b, a, a)
    assert len({asking(a), asking(b), asking(a, b), asking(text_step("a", text="other"))}) == 4


def test_what_is_done_to_a_pending_result_counts():
    fit = text_step("fit")
    uses = [lambda r: r, lambda r: r.a, lambda r: r["a"], lambda r: r.a * 2, lambda r: r.a * 3, lambda r: 2 / r.a]
    uses += [lambda r: r.a / 2, lambda r: f"{r.a:.2f}", lambda r: r.get("a", 1), lambda r: r[:2], lambda r: -r]
    steps = {ArtifactStep("s", "1", print, lambda ctx, use=use: use(ctx.resolved(fit))) for use in uses}
    assert len(steps) == len(uses)


@pytest.mark.parametrize("use", [bool, list, float, lambda r: r > 1, lambda r: r == 1])
def test_a_pending_result_cannot_steer_build_config(use):
    with pytest.raises(StepError, match="has no value while the fingerprint is computed"):
        ArtifactStep("s", "1", print, lambda ctx: use(ctx.resolved(text_step("fit")).rate)).lower()


def test_fingerprinting_touches_no_file_and_no_socket(tmp_path):
    code = """
import sys
from marin_steps import ArtifactStep
raw = ArtifactStep.adopt("raw", "1", "s3://nowhere/data")
step = ArtifactStep("s", "1", print, lambda ctx: [ctx.artifact_path(raw), ctx.output_path])
events = []
sys.addaudithook(lambda event, args: event.startswith(("open", "os.", "socket.")) and events.append(event))
print(step.path("s3://nowhere/store") == "s3://nowhere/store/s/1-" + step.fingerprint()[:12], events)
"""
    assert finish(start_python(tmp_path, "-c", code)) == "True []"


@pytest.mark.parametrize(
    "name", ["../x", "a/../b", "a/..", "/a", "a/", "a//b", "", ".steps", "a b", "a\\b", "a*", "a\n", "x" * 200, 1]
)
def test_bad_names_and_versions_are_refused(name):
    with pytest.raises(StepError, match="name"):
        of(1, name=name)
    with pytest.raises(StepError, match="version"):
        of(1, version=name)


def test_a_chain_of_ten_thousand_and_a_deep_diamond_ask_each_step_once():
    asked = []

    def after(*inputs):
        return ArtifactStep("s", "1", print, lambda ctx: asked.append(1) or {ctx.artifact_path(s) for s in set(inputs)})

    tip = after()
    for _ in range(9_999):
        tip = after(tip)
    tip.lower()
    assert len(asked) == 10_000 > sys.getrecursionlimit()
    for _ in range(100):
        tip = after(after(tip), after(tip, after()))
    tip.lower()
    assert len(asked) == 10_400


def test_a_late_bound_loop_variable_is_explained():
    step = text_step("first")
    for _ in range(2):
        step = ArtifactStep("next", "1", print, lambda ctx: ctx.artifact_path(step))  # noqa: B023
    with pytest.raises(StepError, match=r"depends on itself.*bind"):
        step.lower()


def test_the_prefix_is_the_argument_or_the_variable_or_the_default_and_is_resolved_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = text_step("a")
    assert StepRunner().prefix == str(tmp_path / "marin-store")
    monkeypatch.setenv("MARIN_PREFIX", "from-env/")
    assert step.path() == str(tmp_path / "from-env" / "a" / f"1-{step.fingerprint()[:12]}")
    runner = StepRunner("relative")
    assert StepRunner(f"file://{tmp_path}/relative").prefix == runner.prefix
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    runner.run([step])
    assert Path(step.path(tmp_path / "relative"), "out.txt").read_text() == "a"
    assert not list(Path().iterdir())
