"""What two packages must agree on, although neither imports the other."""

import inspect
import subprocess
import sys

import marin_data._s3
import marin_data._storage
import marin_steps._files
import marin_train._s3
import marin_train._storage
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import expected_runs
from marin_data import TokenizeConfig, lm_mixture_data_config, store_rows
from marin_scaling import CompletedAdamH
from marin_sft import ChatEncoder, pack, prepare_tokenizer
from marin_steps import Resources

from experiments import files
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.runs import training_step
from experiments.runs.train_settings import model_config


@given(st.integers(1, 64), st.sampled_from([8, 64, 128]), st.integers(256, 200_000), st.integers(2, 8192))
def test_the_recipe_and_the_trainer_count_the_same_parameters_and_flops(heads, head_dim, vocab_size, seq_len):
    candidate = CompletedAdamH(vocab_size=vocab_size, head_dim=head_dim).candidate(heads * head_dim, 1e20, seq_len)
    model = model_config(candidate.model_config, 1e4)
    assert model.parameter_count == candidate.params
    assert model.flops_per_token(seq_len) * candidate.tokens == pytest.approx(candidate.flops, rel=1e-12)


def test_packed_chats_mix_with_text_and_arrive_whole(fresh, tmp_path):
    write_byte_tokenizer(ByteTokenizer(str(tmp_path / "bytes")))
    prepare_tokenizer(tmp_path / "bytes", tokenizer := str(tmp_path / "chat"))
    encoder = ChatEncoder(tokenizer)
    chats = [[{"role": "user", "content": "?" * n}, {"role": "assistant", "content": str(n)}] for n in range(40)]
    packed = pack(map(encoder.encode, chats), 128)
    store_rows([packed], str(tmp_path / "rows"), tokenizer)
    text = TokenizeConfig([str(fresh.folder / "prose.jsonl")], cache_path=str(tmp_path / "prose"), tokenizer=tokenizer)

    data = lm_mixture_data_config({"chats": str(tmp_path / "rows"), "prose": text}, {"chats": 1, "prose": 1}).open(128)
    batch = data.rows(0, 2 * len(packed.tokens))
    is_chat = batch.source == data.sources.index("chats")

    def rows(arrays, chosen=slice(None)):
        return sorted(np.hstack([arrays.tokens, arrays.loss_weight, arrays.segment_ids])[chosen].tolist())

    assert rows(batch, is_chat) == rows(packed)


def test_a_ladders_fingerprints_stay_as_they_are_stored(fresh):
    fresh.edit("shard_bytes = 20_000\n", "")  # So that the default is pinned too.
    run = expected_runs(fresh.file)[0]
    steps = [run.data.corpus.caches["prose"], training_step(run, Resources())]
    assert [step.fingerprint()[:12] for step in steps] == ["6b51061ca52e", "164a133df02c"]


@pytest.mark.full
def test_the_python_example_forecasts(tmp_path):
    command = [sys.executable, "-m", "experiments.examples.annealed_ladder"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert 2 < float(output.partition("Expect ")[2].split()[0]) < 5
    assert len(list(tmp_path.glob("marin-store/runs/*/.steps/*.record.json"))) == 9


def test_the_two_packages_that_write_arrays_reach_s3_alike():
    assert inspect.getsource(marin_data._s3) == inspect.getsource(marin_train._s3)


@pytest.mark.parametrize(
    ("location", "is_url"),
    [
        *((url, True) for url in ("s3://bucket/key", "gs://bucket", "hf://datasets/a/b", "https://host/a::b")),
        *((path, False) for path in ("/a/b", "store", "notes::v2", "exp[1]", "a b?*", "mirror/s3://bucket", "a:b")),
    ],
)
def test_all_packages_agree_on_what_is_a_url(location, is_url):
    assert files.is_url(location) == is_url
    assert (marin_data._storage.scheme_of(location) != "file") == is_url
    assert (marin_train._storage.scheme_of(location) is not None) == is_url
    assert marin_steps._files.is_local(location) != is_url
