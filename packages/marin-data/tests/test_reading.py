"""The rows of an opened mixture."""

import itertools
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import reference_order
from corpora import EOS, as_text, build, byte_spec, ids_of, numbered, texts_of, unigram_spec, write
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_data import BlockShuffleConfig, DataError, lm_mixture_data_config
from marin_data._cache import arrays
from marin_data._order.weights import quantise

WEIGHTS = {"books": 3, "code": 1, "wiki": 6}
SHUFFLES = {False: False, "full": "full", (4, 3): BlockShuffleConfig(4, 3), (256, 512): True}


@pytest.fixture(scope="module")
def config(caches):
    return lm_mixture_data_config(caches, WEIGHTS, shuffle=BlockShuffleConfig(4, 3))


@pytest.fixture(scope="module")
def documents(caches):
    return {name: ids_of(cache) for name, cache in caches.items()}


def as_lists(*batches):
    return [np.concatenate(arrays).tolist() for arrays in zip(*batches, strict=True)]


def cut_into_rows(documents, seq_len):
    """Each whole row's tokens, loss weights and segment ids."""
    cells = [(token, number) for number, document in enumerate(documents) for token in document]
    rows = []
    for start in range(0, len(cells) - seq_len + 1, seq_len):
        tokens, numbers = zip(*cells[start : start + seq_len], strict=True)
        weights = [0, *(int(before == number) for before, number in itertools.pairwise(numbers))]
        rows.append((list(tokens), weights, [number - numbers[0] for number in numbers]))
    return rows


@given(
    st.sampled_from(list(SHUFFLES)),
    st.sampled_from([1, 7, 64]),
    st.sampled_from([0, 3000, 2**30]),
    st.lists(st.sampled_from([0, 8185, 2**31 - 5, 2**32 - 5]) | st.integers(0, 2**50), min_size=1, max_size=3),
)
def test_any_row_is_the_stretch_of_its_source_that_the_order_names(caches, documents, shuffle, seq_len, memory, starts):
    config = lm_mixture_data_config(caches, WEIGHTS, validation=(), shuffle=SHUFFLES[shuffle])
    data = config.open(seq_len, memory_bytes=memory)
    stored = {name: cut_into_rows(documents[name], seq_len) for name in documents}
    sizes = {name: len(rows) for name, rows in stored.items()}
    for start in starts:
        found = list(zip(*as_lists(data.rows(start, start + 12)), strict=True))
        order = [reference_order.row_at(start + n, quantise(WEIGHTS), sizes, shuffle, config.seed) for n in range(12)]
        assert found == [(*stored[name][row], data.sources.index(name)) for name, row in order]


@settings(max_examples=10)
@given(st.lists(st.integers(0, 700), max_size=6))
def test_rows_do_not_depend_on_how_they_are_asked_for(config, cuts):
    data, edges = config.open(32), [0, *sorted(cuts), 700]
    with ThreadPoolExecutor(3) as pool:
        pieces = list(pool.map(data.rows, edges[:-1], edges[1:]))
    assert as_lists(*pieces) == as_lists(config.open(32).rows(0, 700))


@pytest.mark.parametrize("memory_bytes", [0, 2**30])
@pytest.mark.parametrize("separators", [{"add_eos": False}, {"add_bos": True, "bos_token": "<|endoftext|>"}])
def test_segments_follow_the_documents_where_eos_does_not_mark_them(tmp_path, separators, memory_bytes):
    cache = build(tmp_path, numbered("a", 40), shard_bytes=500, **separators)
    expected = cut_into_rows(ids_of(cache), 20)
    data = lm_mixture_data_config({"a": cache}, {"a": 1}, shuffle=False).open(20, memory_bytes=memory_bytes)
    assert list(zip(*as_lists(data.rows(0, len(expected)))[:3], strict=True)) == expected


def test_a_batch_has_fixed_types_and_is_the_callers_to_change(config):
    data = config.open(8)
    batch, before = data.rows(0, 4), as_lists(data.rows(0, 4))
    assert [(array.dtype.name, array.shape) for array in batch] == [
        ("int32", (4, 8)),
        ("float32", (4, 8)),
        ("int32", (4, 8)),
        ("int32", (4,)),
    ]
    batch.tokens[:] = 0
    assert as_lists(batch)[1:] == before[1:]
    assert as_lists(data.rows(np.int32(0), np.uint64(4))) == before
    assert data.rows(3, 3).tokens.shape == (0, 8)


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (3, 2), (0.0, 2), (0, 2**40), (2**63, 2**63 + 1)])
def test_bad_row_numbers_are_refused(config, start, stop):
    with pytest.raises(DataError):
        config.open(8).rows(start, stop)


@pytest.mark.parametrize(("hosts", "prefetch"), [(1, 0), (2, 2), (6, 9)])
def test_hosts_slice_each_batch_from_any_step(config, hosts, prefetch):
    data = config.open(8, total_rows=64)
    streams = [data.batches(6, start_step=3, host=host, hosts=hosts, prefetch=prefetch) for host in range(hosts)]
    assert as_lists(*itertools.chain(*zip(*streams, strict=True))) == as_lists(data.rows(18, 60))
    assert as_lists(next(config.open(8).batches(6, start_step=10**9))) == as_lists(data.rows(6 * 10**9, 6 * 10**9 + 6))
    with pytest.raises(DataError, match="cannot be split evenly"):
        data.batches(6, hosts=4)


def test_an_opened_mixture_can_be_pickled(config):
    data = config.open(8)
    expected = as_lists(data.rows(5, 9))
    assert as_lists(pickle.loads(pickle.dumps(data)).rows(5, 9)) == expected


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_process_forked_after_a_read_gives_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK", 64)
    monkeypatch.setattr(arrays, "CHUNKS_PER_FILE", 4)
    cache = build(tmp_path, numbered("a", 90), add_eos=False)
    mixtures = [lm_mixture_data_config({"a": cache}, {"a": 1}).open(50, memory_bytes=size) for size in (0, 2**20)]
    expected = mixtures[0].rows(0, 60)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        for data in mixtures:
            batch = pool.submit(data.rows, 0, 60).result(300)
            assert np.array_equal(batch.tokens, expected.tokens)
            assert np.array_equal(batch.segment_ids, expected.segment_ids)
        Path(cache.path, "shards/000000/train/tokens/c/2").write_bytes(b"junk")
        with pytest.raises(DataError, match="tokens/c/2 cannot be decoded"):
            pool.submit(mixtures[0].rows, 0, 60).result(300)


def test_a_lost_file_is_an_error_each_time_until_it_is_back(tmp_path):
    cache = build(tmp_path, numbered("a", 9))
    data = lm_mixture_data_config({"a": cache}, {"a": 1}, shuffle=False).open(4)
    file = Path(cache.path, "shards/000000/train/tokens/c/0")
    file.rename(tmp_path / "aside")
    for _ in range(2):
        with pytest.raises(DataError, match="shards/000000/train/tokens/c/0 is missing"):
            data.rows(0, 1)
    (tmp_path / "aside").rename(file)
    assert as_text(pickle.loads(pickle.dumps(data)).rows(0, 1).tokens) == "a 0 "


def test_a_source_shorter_than_a_row_is_refused(config):
    with pytest.raises(DataError, match=r'Source "code" has [\d,]+ training tokens, less than one row'):
        config.open(2000)


def test_the_identity_covers_the_rows_so_far_and_no_more(tmp_path, caches, config):
    def identity(config, rows=100, seq_len=8):
        return config.open(seq_len).identity(rows)

    def with_code(cache):
        return lm_mixture_data_config(caches | {"code": cache}, WEIGHTS, shuffle=config.shuffle)

    scheduled = replace(config, schedule={100: {"code": 1}}, validation=["wiki"])
    moved = with_code(shutil.copytree(caches["code"].path, tmp_path / "moved"))
    assert identity(config) == identity(scheduled) == identity(moved)
    others = [
        identity(config),
        identity(config, rows=101),
        identity(scheduled, rows=101),
        identity(config, seq_len=9),
        identity(replace(config, seed=1)),
        identity(replace(config, shuffle="full")),
        identity(with_code(caches["wiki"])),
    ]
    assert len(set(others)) == len(others)


def test_a_trace_gives_each_segments_text_and_line(caches, config):
    data, lines = config.open(48), {name: numbered(name, 300) for name in caches}
    for row in [*range(12), 10**10]:
        segments, batch = data.trace(row), data.rows(row, row + 1)
        assert [segment.stop for segment in segments] == [*(segment.start for segment in segments[1:]), 48]
        for segment in segments:
            assert (segment.source, segment.file) == (data.sources[batch.source[0]], "corpus.jsonl")
            tokens = batch.tokens[0, segment.start : segment.stop]
            assert segment.text == as_text(tokens) + "<|endoftext|>" * int(tokens[-1] == EOS)
            assert as_text(tokens).strip("\ufffd") in lines[segment.source][segment.line - 1]


def scored_text(validation):
    batch = validation.rows(0, validation.num_rows)
    return as_text(batch.tokens[batch.segment_ids >= 0])


def test_what_each_validation_source_is_scored_on(caches):
    components = caches | {"wiki-again": caches["wiki"]}
    config = lm_mixture_data_config(components, {"wiki": 1}, validation=components, held_out=["books"])
    assert config.held_out == ("books",)
    found = {name: scored_text(rows) for name, rows in config.open(50).validation.items()}
    train, held_out = ({name: "".join(texts_of(caches[name], s)) for name in caches} for s in ("train", "validation"))
    assert found == {
        "wiki": held_out["wiki"],
        "wiki-again": held_out["wiki"],
        "books": held_out["books"],
        "code": train["code"] + held_out["code"],
    }


def test_a_source_that_joins_later_counts_as_trained_on(caches):
    config = lm_mixture_data_config(caches, {"wiki": 1}, schedule={9: {"code": 1}}, held_out=["code"])
    assert config.held_out == ()
    assert scored_text(config.open(50).validation["code"]) == "".join(texts_of(caches["code"], "validation"))


def test_a_source_with_validation_paths_is_scored_on_them(tmp_path, caches):
    own = build(tmp_path, ["train"], validation_paths=write(tmp_path / "v.txt", b"score"))
    data = lm_mixture_data_config({"own": own, "wiki": caches["wiki"]}, {"wiki": 1}).open(8)
    assert as_lists(data.validation["own"].rows(0, 1)) == [
        [[*b"score", EOS, 0, 0]],
        [[0, 1, 1, 1, 1, 1, 0, 0]],
        [[0, 0, 0, 0, 0, 0, -1, -1]],
        [-1],
    ]


def test_default_settings_hold_out_enough_to_train_on_a_source_and_score_it(tmp_path):
    cache = build(tmp_path, numbered("a", 2000), validation_share=0.01)
    assert 8 < cache.num_documents("validation") < 35
    assert lm_mixture_data_config({"a": cache}, {"a": 1}, validation="a").open(8).validation["a"].num_rows > 8


def test_a_trained_source_with_nothing_held_out_cannot_be_scored(tmp_path):
    with pytest.raises(DataError, match=r'Source "a" .* raise `validation_share`'):
        lm_mixture_data_config({"a": build(tmp_path, numbered("a", 9))}, {"a": 1}, validation="a").open(8)


def test_a_cap_spreads_validation_rows_over_the_source(caches):
    config = lm_mixture_data_config(caches, {"code": 1})
    every, capped = config.open(16).validation["wiki"], config.open(16, 4).validation["wiki"]
    expected = every.rows(0, every.num_rows).tokens[[every.num_rows * eighth // 8 for eighth in (1, 3, 5, 7)]]
    assert capped.rows(0, capped.num_rows).tokens.tolist() == expected.tolist()


@pytest.mark.parametrize(("spec", "expected"), [(byte_spec(["Ġ t", "Ġt h"]), 9), (unigram_spec(), 10)])
def test_num_bytes_counts_the_text_that_is_predicted(tmp_path, spec, expected):
    # Of these 10 bytes, "x" is not predicted, unless the tokenizer puts a space before it.
    components = {"a": build(tmp_path / "a", ["a" * 99], spec), "b": build(tmp_path / "b", ["x the 日x"], spec)}
    assert lm_mixture_data_config(components, {"a": 1}).open(32).validation["b"].num_bytes == expected
