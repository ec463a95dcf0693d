"""Which ids a document gets, and when two tokenizers are the same."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from corpora import (
    BYTE_LEVEL,
    EOS,
    added,
    build,
    byte_spec,
    files_in,
    ids_of,
    plain_ids,
    save_tokenizer,
    unigram_spec,
    write,
)
from marin_data import (
    DataError,
    NoEosError,
    TokenizeConfig,
    TokenizedCache,
    lm_mixture_data_config,
    tokenize,
    vocabulary_size,
)
from marin_data._build import shard
from marin_data._text import documents
from marin_data._tokenizer import windows
from marin_data._tokenizer.files import Tokenizer

MERGES = ["Ċ Ċ", "a b", "b c", "ab c", "a bc", "Ġ a"]
BOS = 257
TEXTS = ["abc abc\n\nbc", "ünï 日本語 🙂 the end ", "\n\n\n x"]


def split_then_bytes(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


def whole_words():
    spec = byte_spec(MERGES, pre_tokenizer=split_then_bytes(r"\s"))
    spec["model"]["ignore_merges"] = True
    return spec


def word_level():
    vocabulary = {"[UNK]": 0, "</s>": 1, "abc": 2, "x": 3}
    return {
        "version": "1.0",
        "added_tokens": [added(0, "[UNK]"), added(1, "</s>"), added(4, "bc", special=False)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }


STYLES = {
    "gpt2": (byte_spec(MERGES), "<|endoftext|>", EOS),
    "whole-words": (whole_words(), "<|endoftext|>", EOS),
    "unigram": (unigram_spec(), "</s>", 2),
    "word-level": (word_level(), "</s>", 1),
}


@pytest.mark.parametrize("style", STYLES)
def test_ids_are_the_librarys_and_a_quoted_marker_stays_text(tmp_path, style):
    spec, marker, eos = STYLES[style]
    *plain, quoting = ids_of(build(tmp_path, [*TEXTS, f"{marker} a {marker} b{marker}"], spec))
    assert plain == [[*plain_ids(spec, text), eos] for text in TEXTS]
    assert quoting.index(eos) == len(quoting) - 1


@pytest.mark.parametrize("style", STYLES)
def test_a_long_document_is_encoded_in_windows_with_the_same_ids_and_split(tmp_path, monkeypatch, style):
    spec, draw = STYLES[style][0], random.Random(0)
    words = "".join(draw.choices(["abc", " a", "b", "\n\n", " ", "日", " the"], k=9000))
    texts = ["short", words, "ab" * 9000, " " * 9000 + "x", "abc " * 3000 + "c" * 9000 + " x" * 3000, "end"]
    whole = build(tmp_path / "whole", texts, spec, validation_share=0.5)
    monkeypatch.setattr(shard, "_LONG_DOCUMENT_BYTES", 1000)
    monkeypatch.setattr(documents, "BUFFER_BYTES", 1000)
    monkeypatch.setattr(windows, "WINDOW", 4000)
    monkeypatch.setattr(windows, "_OVERLAP", 500)
    assert files_in(Path(build(tmp_path / "cut", texts, spec, validation_share=0.5).path)) == files_in(Path(whole.path))


def test_a_separator_that_is_not_marked_special_stays_text_too(tmp_path):
    spec = byte_spec()
    spec["added_tokens"].append(added(258, "<sep>", special=False))
    assert ids_of(build(tmp_path, ["<sep>"], spec, eos_token="<sep>")) == [[*b"<sep>", 258]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [*b"hello", EOS]), ({"add_bos": True}, [BOS, *b"hello", EOS]), ({"add_eos": False}, [*b"hello"])],
)
def test_the_tokenizers_own_bos_truncation_padding_and_dropout_play_no_part(tmp_path, settings, expected):
    bos, text = {"SpecialToken": {"id": "B", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spec = byte_spec(
        ["a b"],
        post_processor={
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"B": {"id": "B", "ids": [BOS], "tokens": ["<|begin_of_text|>"]}},
        },
        truncation={"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "Ā"},
    )
    spec["model"]["dropout"] = 1.0
    hello, merged = ids_of(build(tmp_path, ["hello", "ab"], spec, **settings))
    assert hello == expected
    assert 258 in merged


def test_eos_comes_from_the_setting_then_the_tokenizers_files_or_is_an_error(tmp_path):
    spec = byte_spec()
    spec["added_tokens"] = [added(258, "<end>"), added(259, "<turn>")]
    with pytest.raises(DataError, match=r"does not say which token is its EOS\. Set eos_token .*<end>"):
        build(tmp_path / "a", ["x"], spec)
    with pytest.raises(DataError, match='has no token "<nope>"'):
        build(tmp_path / "a", ["x"], spec, eos_token="<nope>")
    for name, eos_token, expected in [("b", None, 259), ("c", "<end>", 258)]:
        save_tokenizer(tmp_path / name / "tokenizer", spec, eos_token={"content": "<turn>"})
        assert ids_of(build(tmp_path / name, ["x"], spec, eos_token=eos_token)) == [[*b"x", expected]]


@pytest.mark.parametrize("largest", [2**16 - 1, 2**16])
def test_ids_around_sixteen_bits_are_stored_whole(tmp_path, largest):
    cache = build(tmp_path, ["abx"], byte_spec(["a b"], filler=largest - 258))
    assert cache.vocab_size == largest + 1
    assert lm_mixture_data_config({"a": cache}, {"a": 1}).open(3).rows(0, 1).tokens.tolist() == [[largest, 120, EOS]]


def test_a_missing_eos_has_an_error_of_its_own(tmp_path):
    with pytest.raises(NoEosError, match="or set `add_eos=False`") as error:
        build(tmp_path, ["a"], eos_token="<none>")
    assert error.value.finding.endswith("Set eos_token to one of its tokens (it has <|endoftext|>, <|begin_of_text|>).")


def test_a_document_that_normalizes_to_nothing_is_kept(tmp_path):
    spec = byte_spec(normalizer={"type": "Strip", "strip_left": True, "strip_right": True})
    assert ids_of(build(tmp_path, [" ", "a", "  "], spec, add_eos=False)) == [[], [97], []]


@pytest.mark.parametrize("unit", ["\n\nabc a", "abc"])
def test_a_document_larger_than_a_shard_gets_the_ids_of_encoding_it_whole(tmp_path, unit):
    # This pre-tokenizer treats the start of a text apart, so any cut would show.
    spec, text = byte_spec(MERGES, pre_tokenizer=split_then_bytes(r"\A\n\n")), "\n\n" + unit * 40_000
    plain = ids_of(build(tmp_path, ["a", text, "b"], spec, shard_bytes=50_000))
    assert plain == [[97, EOS], [*plain_ids(spec, text), EOS], [98, EOS]]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (byte_spec(MERGES[::-1]), "their merges differ"),
        (byte_spec(MERGES, normalizer={"type": "NFC"}), r"their normalizers differ \(NFC, none\)"),
        (byte_spec(MERGES, pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}), "their pre-tokenizers differ"),
        (byte_spec(MERGES, filler=1), "their vocabularies differ"),
        (byte_spec(MERGES, added_tokens=[added(EOS, "<|endoftext|>")]), "their added tokens differ"),
    ],
)
def test_different_tokenizers_are_refused_with_the_part_that_differs(tmp_path, other, difference):
    wiki = build(tmp_path / "wiki", TEXTS, byte_spec(MERGES))
    books = TokenizeConfig(tmp_path / "wiki/corpus.jsonl", tmp_path / "books", save_tokenizer(tmp_path / "t", other))
    with pytest.raises(DataError, match=f'"books" and "wiki" use different tokenizers: {difference}'):
        lm_mixture_data_config({"wiki": wiki, "books": books}, {"wiki": 1}).open(4)
    assert not (tmp_path / "books").exists()


def test_what_does_not_decide_the_ids_is_not_part_of_the_identity(tmp_path):
    one = build(tmp_path / "one", TEXTS, byte_spec(MERGES))
    spec = byte_spec(MERGES, decoder=None, post_processor=BYTE_LEVEL)
    spec["model"] |= {"merges": MERGES, "dropout": None, "fuse_unk": False}
    folder = save_tokenizer(tmp_path / "moved", chat_template="{{ messages }}")
    write(folder / "tokenizer.json", b"\xef\xbb\xbf" + json.dumps(spec, indent=2, sort_keys=True).encode())
    two = tokenize(TokenizeConfig(tmp_path / "one/corpus.jsonl", tmp_path / "two", folder, validation_share=0))
    assert (one.tokenizer_identity, ids_of(one)) == (two.tokenizer_identity, ids_of(two))
    assert lm_mixture_data_config({"a": one, "b": two}, {"a": 1, "b": 1}).open(4).sources == ("a", "b")


@pytest.mark.parametrize("style", STYLES)
def test_identity_survives_being_saved_by_the_installed_library(tmp_path, style):
    original = save_tokenizer(tmp_path, STYLES[style][0]) / "tokenizer.json"
    saved = write(tmp_path / "saved.json", tokenizers.Tokenizer.from_file(str(original)).to_str().encode())
    assert Tokenizer.load(str(saved)).parts == Tokenizer.load(str(original)).parts


def test_a_tokenizer_edited_in_place_is_noticed(tmp_path):
    cache = build(tmp_path, TEXTS, byte_spec(MERGES))
    with pytest.raises(DataError, match=r"with another tokenizer .* merges differ"):
        build(tmp_path, TEXTS, byte_spec(MERGES[::-1]))
    assert Tokenizer.load(TokenizedCache(cache.path).tokenizer).identity == cache.tokenizer_identity


def test_vocabulary_size_takes_a_file_a_folder_or_a_url(tokenizer):
    assert {vocabulary_size(place) for place in [tokenizer, tokenizer / "tokenizer.json", tokenizer.as_uri()]} == {258}


@pytest.mark.parametrize("content", [b"{", b"[]", b'{"model": 3}', b'{"model": {"vocab": {}}}', b"\xff"])
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, content):
    with pytest.raises(DataError, match=r"odd\.json"):
        vocabulary_size(write(tmp_path / "odd.json", content))
    with pytest.raises(DataError, match=r"There is no tokenizer\.json at"):
        vocabulary_size(tmp_path)


@pytest.mark.full
@pytest.mark.hub
def test_gpt2_from_the_hub(tmp_path):
    corpus = write(tmp_path / "a.jsonl", ["Hello world<|endoftext|>"])
    cache = tokenize(TokenizeConfig(corpus, tmp_path / "cache", "openai-community/gpt2", validation_share=0))
    assert ids_of(cache) == [[15496, 995, 27, 91, 437, 1659, 5239, 91, 29, 50256]]
    assert cache.tokenizer_identity == "9ea493002be7d090ee14ea7c5b992fcdc16a84caaf209c1c10b8bb22bd03d80f"
    assert vocabulary_size("hf://openai-community/gpt2/tokenizer.json") == cache.vocab_size == 50257


@pytest.mark.full
@pytest.mark.skipif(not hasattr(tokenizers.Tokenizer, "compile"), reason="tokenizers 0.23 takes minutes and 3 GB")
@pytest.mark.parametrize("unit", ["\n\n\n a", "abc"])
def test_a_document_of_twenty_megabytes(tmp_path, unit):
    split = split_then_bytes(r"\A\n\n")
    split["pretokenizers"][1] = BYTE_LEVEL
    spec, repeats = byte_spec(MERGES, pre_tokenizer=split), 20_000_000 // len(unit)
    (document,) = build(tmp_path, [unit * repeats], spec).documents()
    assert np.array_equal(document, [*plain_ids(spec, unit * repeats), EOS])
