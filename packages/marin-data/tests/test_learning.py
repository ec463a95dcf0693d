"""Tokenizers that are learnt from the corpus."""

import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from corpora import files_in, write
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_data import DataError, LearnTokenizerConfig, TextEncoder, TextSource, learn_tokenizer, vocabulary_size
from marin_data._build import learn
from marin_data._tokenizer.bpe import MARKERS, learn_merges


def prose(letters, count):
    draw = random.Random(letters)
    words = ["".join(draw.choices(letters, k=draw.randint(2, 7))) for _ in range(300)]
    return [" ".join(draw.choices(words, k=30)) for _ in range(count)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A config whose tokenizer has been learnt."""
    folder = tmp_path_factory.mktemp("learnt")
    texts = {"latin": prose("abcdef", 300), "greek": prose("αβγδεζ", 100)}
    sources = {name: TextSource(write(folder / f"{name}.jsonl", texts[name])) for name in texts}
    config = LearnTokenizerConfig(sources, {"latin": 1, "greek": 1}, 400, folder / "bpe", sample_bytes=20_000)
    learn_tokenizer(config)
    return config


def test_it_has_the_size_that_was_asked_for_with_the_markers(config):
    spec = json.loads(Path(config.output_path, "tokenizer.json").read_bytes())
    assert vocabulary_size(config.output_path) == 400
    assert {token["content"]: token["id"] for token in spec["added_tokens"]} == {
        marker: number for number, marker in enumerate(MARKERS, 389)
    }


@given(st.lists(st.text() | st.sampled_from([*MARKERS, " abc", "αβ", "\r\n", "  "])).map("".join))
def test_any_text_comes_back_and_a_quoted_marker_stays_text(config, text):
    encoder = TextEncoder(config.output_path)
    (ids,) = encoder.encode([text])
    assert encoder.decode(ids) == text
    assert all(token < 389 for token in ids)


def merged(word, pair):
    parts = []
    for part in word:
        parts[-1:] = [b"".join(pair)] if (*parts[-1:], part) == pair else [*parts[-1:], part]
    return parts


@settings(max_examples=15)
@given(st.lists(st.text("abc", min_size=1, max_size=9), min_size=1, max_size=12))
def test_each_merge_joins_a_most_frequent_pair(texts):
    words = [[bytes([byte]) for byte in text.encode()] for text in texts]
    for pair in learn_merges(iter(texts), 200):
        counts = Counter(pair for word in words for pair in pairwise(word))
        assert counts[pair] == max(counts.values())
        words = [merged(word, pair) for word in words]
    assert all(len(word) == 1 for word in words)


def test_it_is_the_same_anywhere_and_changes_with_the_seed(tmp_path, config):
    moved = {
        name: TextSource(shutil.copy(config.sources[name].train_paths[0], tmp_path)) for name in ("latin", "greek")
    }
    learn_tokenizer(replace(config, sources=moved, weights={"greek": 5, "latin": 5}, output_path=tmp_path / "same"))
    learn_tokenizer(replace(config, seed=1, output_path=tmp_path / "other"))
    assert files_in(tmp_path / "same") == files_in(Path(config.output_path)) != files_in(tmp_path / "other")


def test_a_heavier_source_gets_longer_tokens(tmp_path, config):
    even = learn_tokenizer(config).bytes_per_token
    only = learn_tokenizer(replace(config, weights={"latin": 1}, output_path=tmp_path)).bytes_per_token
    assert only["latin"] > even["latin"] > 1
    assert only["greek"] == 1 < even["greek"]


def test_a_sample_that_ends_at_the_limit_on_distinct_words_keeps_its_shares(tmp_path, config, monkeypatch):
    given_texts = []
    monkeypatch.setattr(learn, "_LEAST_ROOM_FOR_WORDS", 1)
    monkeypatch.setattr(learn, "learn_merges", lambda texts, count: given_texts.extend(texts) or [])
    unspaced = TextSource(write(tmp_path / "a.jsonl", [text.replace(" ", "") for text in prose("αβγδεζ", 300)]))
    sources = config.sources | {"greek": unspaced}
    learn_tokenizer(replace(config, sources=sources, vocab_size=267, output_path=tmp_path, sample_bytes=80_000))
    latin, greek = (sum(len(t.encode()) for t in given_texts if t.isascii() == is_latin) for is_latin in (True, False))
    assert 18_000 < greek < 20_000
    assert latin == pytest.approx(greek, abs=500)


@pytest.mark.parametrize("by_paths", [False, True])
def test_held_out_documents_are_not_learnt_from(tmp_path, by_paths):
    secret = "zz " * 4000  # Its hash is among the lowest nine tenths.
    held_out = {"validation_paths": write(tmp_path / "v.jsonl", [secret])} if by_paths else {"validation_share": 0.9}
    source = TextSource(write(tmp_path / "a.jsonl", [secret, *prose("abc", 200)]), **held_out)
    learn_tokenizer(LearnTokenizerConfig({"a": source}, {"a": 1}, 280, tmp_path / "bpe"))
    assert len(next(iter(TextEncoder(tmp_path / "bpe").encode(["zz"])))) == 2


def test_too_little_text_or_another_tokenizer_in_the_way_is_refused(tmp_path, config):
    with pytest.raises(DataError, match="has words for only"):
        learn_tokenizer(replace(config, vocab_size=50_000, output_path=tmp_path))
    write(tmp_path / "tokenizer.json", b"mine")
    with pytest.raises(DataError, match=r"already has another tokenizer\.json"):
        learn_tokenizer(replace(config, output_path=tmp_path))
    assert files_in(tmp_path) == {"tokenizer.json": b"mine"}
