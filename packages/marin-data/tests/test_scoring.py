"""Validation sets on their own."""

import numpy as np
import pytest
from corpora import EOS, as_text, build, byte_spec, numbered, texts_of
from marin_data import lm_mixture_data_config, validation_set


def everything(scored):
    return scored.rows(0, scored.num_rows)


@pytest.mark.parametrize("max_rows", [None, 5])
@pytest.mark.parametrize(("name", "held_out"), [("wiki", True), ("code", False)])
def test_a_set_alone_has_the_rows_that_a_mixture_gives_it(caches, name, held_out, max_rows):
    mixed = lm_mixture_data_config(caches, {"wiki": 1}, validation=[name]).open(16, max_rows).validation[name]
    alone = validation_set(caches[name].path, 16, held_out=held_out, max_rows=max_rows)
    assert all(map(np.array_equal, everything(alone), everything(mixed)))
    assert alone.num_bytes == mixed.num_bytes


@pytest.mark.parametrize("held_out", [True, False])
def test_a_limit_in_bytes_keeps_the_same_documents_under_any_tokenizer(tmp_path, held_out):
    texts, spec = numbered("ab", 400), byte_spec(["a b", "x x"])
    plain = build(tmp_path / "1", texts, validation_share=0.3, shard_bytes=3000)
    merged = build(tmp_path / "2", texts, spec, validation_share=0.3, add_eos=False)

    batch = everything(validation_set(plain, 16, held_out=held_out, max_bytes=700))
    tokens = batch.tokens[batch.segment_ids >= 0]
    chosen = [as_text(ids) for ids in np.split(tokens, np.flatnonzero(tokens == EOS) + 1)[:-1]]
    assert set(chosen) <= set(texts_of(plain, "validation") if held_out else texts)
    assert 550 < len("".join(chosen).encode()) < 850

    batch = everything(validation_set(merged, 4096, held_out=held_out, max_bytes=700))
    words = {258: "ab", 259: "xx"}
    segments = [batch.tokens[batch.segment_ids == number] for number in range(batch.segment_ids.max() + 1)]
    spelt = [b"".join(words[t].encode() if t in words else bytes([t]) for t in ids.tolist()) for ids in segments]
    assert [text.decode() for text in spelt] == chosen
