"""A mixture as a value, before anything is read."""

from dataclasses import dataclass, field, replace

import pytest
from corpora import build, byte_spec, numbered, write
from marin_data import (
    DEFAULT_LM_DATA_SHUFFLE,
    BlockShuffleConfig,
    DataError,
    TokenizeConfig,
    lm_mixture_data_config,
    mixture,
)
from marin_data._storage import Folder


@dataclass(frozen=True)
class Handle:
    name: str
    version: str = "1"


@dataclass
class Context:
    paths: dict = field(default_factory=dict)

    @property
    def is_fingerprint(self):
        return not self.paths

    def artifact_path(self, handle):
        return self.paths[handle.name] if self.paths else f"{handle.name}@{handle.version}"


BOOKS, CODE, WIKI = Handle("books"), Handle("code"), Handle("wiki")


def planned(*arguments, **settings):
    return mixture(Context(), *arguments, **settings)


def test_the_fingerprint_phase_reads_nothing(monkeypatch):
    monkeypatch.delattr(Folder, "__init__")
    config = planned({WIKI: 7, BOOKS: 3}, validation=(CODE, WIKI))
    assert {name: component.cache_path for name, component in config.components.items()} == {
        "books": "books@1",
        "code": "code@1",
        "wiki": "wiki@1",
    }
    assert config.train_weights == {"books": 0.3, "code": 0, "wiki": 0.7}
    assert config.shuffle == DEFAULT_LM_DATA_SHUFFLE == BlockShuffleConfig(256, 512)


def test_equal_mixtures_have_one_normal_form():
    one = planned({WIKI: 7, BOOKS: 3}, [WIKI, BOOKS], schedule={5: {WIKI: 14, BOOKS: 6}}, held_out=[WIKI])
    other = planned({BOOKS: 0.3, WIKI: 0.7}, iter([BOOKS, WIKI, BOOKS]), shuffle=True)
    assert repr(one) == repr(other) == repr(replace(one))


def test_the_seed_follows_the_first_stage_and_the_shuffle_and_nothing_else(caches):
    train = {WIKI: 7, BOOKS: 3}
    running = Context({name: cache.path for name, cache in caches.items()})
    same = [
        planned(train),
        planned(train, [CODE], max_epochs=3),
        planned(train | {CODE: 0}, schedule={100: {CODE: 1}}),
        mixture(running, train),
    ]
    assert len({config.seed for config in same}) == 1
    different = [
        planned(train),
        planned({WIKI: 6, BOOKS: 4}),
        planned({Handle("wiki", "2"): 7, BOOKS: 3}),
        planned({CODE: 7, BOOKS: 3}),
        planned(train, shuffle="full"),
        planned(train, shuffle=BlockShuffleConfig(128)),
    ]
    assert len({config.seed for config in different}) == len(different)
    assert planned(train, seed=0).seed == 0


def test_the_run_phase_checks_the_caches(tmp_path, caches):
    other = build(tmp_path, ["x"], byte_spec(["a b"]))
    with pytest.raises(DataError, match='"code" and "wiki" use different tokenizers'):
        mixture(Context({"wiki": caches["wiki"].path, "code": other.path}), {WIKI: 1}, [CODE])
    with pytest.raises(DataError, match='Source "wiki": There is no token cache at'):
        mixture(Context({"wiki": str(tmp_path)}), {WIKI: 1})
    assert mixture(Context({"wiki": caches["wiki"].path}), {WIKI: 1}).tokenizer == caches["wiki"].tokenizer


def test_two_versions_under_one_name_are_refused():
    with pytest.raises(DataError, match='Two different sources are named "wiki"'):
        planned({WIKI: 1}, [Handle("wiki", "2")])


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "0.5", None, True, 1e-13])
def test_a_bad_weight_is_refused_by_the_name_of_its_source(weight):
    with pytest.raises(DataError, match='"books"'):
        planned({WIKI: 1, BOOKS: weight})
    with pytest.raises(DataError, match='"books" from row 1,000'):
        planned({WIKI: 1}, schedule={1000: {WIKI: 1, BOOKS: weight}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"wiki": 0}}, r'No source has a weight above 0 \("wiki": 0\)'),
        ({"weights": {"wikki": 1}}, 'Did you mean "wiki"'),
        ({"weights": [1]}, "must map each source"),
        ({"validation": ["code"]}, 'validation names "code"'),
        ({"held_out": "code"}, 'held_out names "code"'),
        ({"schedule": {0: {"wiki": 1}}}, "later stage starts"),
        ({"schedule": {0.5: {"wiki": 1}}}, "later stage starts"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"seed": -1}, "seed must be"),
        ({"max_epochs": 0}, "above 0"),
        ({"max_epochs": {"code": 1}}, 'max_epochs names "code"'),
        ({"components": {}}, "from 1 to 10,000 sources"),
        ({"components": {str(number): "x" for number in range(10_001)}}, "from 1 to 10,000 sources"),
    ],
)
def test_bad_settings_are_refused_while_planning(settings, message):
    with pytest.raises(DataError, match=message):
        lm_mixture_data_config(**{"components": {"wiki": "nowhere"}, "weights": {"wiki": 1}} | settings)


def test_open_builds_the_caches_that_are_missing(tmp_path, tokenizer, caches):
    def source(name, **settings):
        return TokenizeConfig(
            write(tmp_path / f"{name}.jsonl", numbered(name, 50)), tmp_path / name, tokenizer, **settings
        )

    components = {"a": source("a", validation_paths=write(tmp_path / "v.txt", b"v")), "b": source("b")}
    config = lm_mixture_data_config(
        components | {"c": source("c"), "wiki": caches["wiki"]}, {"a": 1, "b": 1, "wiki": 1}
    )
    assert (config.validation, config.tokenizer) == (("a", "c"), str(tokenizer))
    assert not (tmp_path / "a").exists()
    assert config.open(8).sources == ("a", "b", "wiki")
    assert (tmp_path / "c/manifest.json").exists()


def test_the_limit_on_epochs_fails_before_the_first_row(caches):
    rows = caches["code"].num_tokens() // 16
    config = lm_mixture_data_config(caches, {"wiki": 1}, schedule={10: {"code": 1}}, max_epochs=2)
    wiki, code = config.open(16, total_rows=10 + 2 * rows).usage(10 + 2 * rows)
    assert (wiki.tokens, code.epochs, code.available_tokens) == (160, 2, rows * 16)
    assert wiki.share == pytest.approx(10 / (10 + 2 * rows))
    with pytest.raises(DataError, match=r'"code" would be read 2\.0\d* times \(limit 2\)'):
        config.open(16, total_rows=11 + 2 * rows)
    assert replace(config, max_epochs={"wiki": 1}).open(16, total_rows=10**9).sources == ("wiki", "code")
    with pytest.raises(DataError, match="needs total_rows"):
        config.open(16)
