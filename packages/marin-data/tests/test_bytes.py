"""The divisor of bits per byte is the size of the user's text, whatever the tokenizer makes of it."""

import json
import shutil
from pathlib import Path

import pytest
from corpora import BYTE_LEVEL, added, build, byte_spec, unigram_spec, write
from marin_data import DataError, TokenizeConfig, lm_mixture_data_config, tokenize, validation_set
from marin_data._hashing import with_hash

STORED = Path(__file__).parent / "stored/nfkc-v1"
TEXTS = [f"x{number} " + ["ＣＰＵ２", "a  b c ", "▁㍿É", "e\u0301 "][number % 4] * number for number in range(40)]


def without(token):
    spec = byte_spec()
    spec["model"]["vocab"]["unused"] = spec["model"]["vocab"].pop(token)
    return spec


def unknown_words():
    model = {"type": "WordLevel", "vocab": {"[UNK]": 0, "</s>": 1, "a": 2}, "unk_token": "[UNK]"}
    tokens = [added(0, "[UNK]"), added(1, "</s>"), added(3, "<s>")]
    return {"version": "1.0", "added_tokens": tokens, "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}


SPECS = {
    "plain": byte_spec(),
    "nfkc": byte_spec(normalizer={"type": "NFKC"}),
    "nfd": byte_spec(normalizer={"type": "NFD"}),
    "prefix-space": byte_spec(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}),
    "no-spaces": byte_spec(pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}, BYTE_LEVEL]}),
    "lacks-a-byte": without("c"),
    "byte-fallback": unigram_spec(),
    "unknown-words": unknown_words(),
}


def size(texts):
    return len("".join(texts).encode())


def as_stored_by_earlier_releases(cache):
    manifest = json.loads((path := Path(cache.path, "manifest.json")).read_text())
    for shard in manifest["shards"]:
        del shard["splits"]["train"]["hashes"]["bytes"]
    del manifest["hash"]
    path.write_text(json.dumps(with_hash(manifest)))
    return cache.path


@pytest.mark.parametrize("name", SPECS)
def test_any_choice_of_documents_has_the_size_of_its_text(tmp_path, name):
    cache = build(tmp_path, TEXTS, SPECS[name], add_bos=True, shard_bytes=3000)
    cache.verify()
    assert validation_set(cache, 2**14, held_out=False).num_bytes == pytest.approx(size(TEXTS))
    chosen = validation_set(cache, 2**14, held_out=False, leave_out=[n for n in range(40) if n % 4])
    assert chosen.num_bytes == pytest.approx(size(TEXTS[::4]))


def test_an_eos_that_is_an_ordinary_token_is_not_text(tmp_path):
    assert validation_set(build(tmp_path, ["xab"], eos_token="!"), 8, held_out=False).num_bytes == 2


@pytest.mark.parametrize("max_rows", [None, 7])
def test_a_normalizer_that_changes_nothing_leaves_the_count_of_any_rows(tmp_path, max_rows):
    texts = [f"é {number} " * number for number in range(30)]
    plain = build(tmp_path / "1", texts, shard_bytes=900)
    normalized = build(tmp_path / "2", texts, byte_spec(normalizer={"type": "NFC"}), shard_bytes=900)
    expected = validation_set(plain, 16, held_out=False, max_rows=max_rows).num_bytes
    assert validation_set(normalized, 16, held_out=False, max_rows=max_rows).num_bytes == expected
    stored = as_stored_by_earlier_releases(normalized)
    assert validation_set(stored, 16, held_out=False, max_rows=max_rows).num_bytes == expected


def test_an_earlier_cache_is_counted_exactly_if_its_tokenizer_only_adds_a_space(tmp_path):
    stored = as_stored_by_earlier_releases(build(tmp_path, ["the ab", "a", "日 x"], unigram_spec(), add_bos=True))
    assert validation_set(stored, 64, held_out=False, leave_out=[0]).num_bytes == size(["a", "日 x"])


def test_an_earlier_cache_is_counted_whole_and_a_part_after_following_the_advice(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "cache")
    test, train = ["xthree", "xＦＯＵＲ"], ["xＡＢ one", "xtwo ２２"]
    identity = lm_mixture_data_config({"a": folder}, {"a": 1}).open(4).identity(9)
    # Of 25 tokens of text, each document's first is not scored.
    assert validation_set(folder, 64, held_out=False).num_bytes == pytest.approx(size(test + train) * 21 / 25)
    with pytest.raises(DataError, match=r"Delete its manifest\.json and build it again"):
        _ = validation_set(folder, 64, held_out=False, leave_out=[1, 2, 3]).num_bytes

    (folder / "manifest.json").unlink()
    paths = [write(tmp_path / "test.jsonl", test), write(tmp_path / "train.jsonl", train)]
    tokenize(TokenizeConfig(paths, folder, STORED / "tokenizer", validation_share=0))
    assert validation_set(folder, 64, held_out=False, leave_out=[1, 2, 3]).num_bytes == len("three")
    assert lm_mixture_data_config({"a": folder}, {"a": 1}).open(4).identity(9) == identity
