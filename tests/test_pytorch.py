"""marin-data under real PyTorch and transformers, in the interpreters that the environment names."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from marin_data import (
    LearnTokenizerConfig,
    TextEncoder,
    TextSource,
    TokenizeConfig,
    learn_tokenizer,
    lm_mixture_data_config,
    tokenize,
)
from marin_train import ModelConfig, evaluate, init_model, save_hf

pytestmark = pytest.mark.full

TEXTS = ["def f(x):\r\n\treturn  x ** 12345 . It's", " naïve 日本語 🙂\u00a0\x00\n\n\n ", "E\u0301 ſ'S ٣٤٥٦"]
TWO_RANKS = """
import json, torch, torch.distributed as distributed
from marin_data import TorchDataset, lm_mixture_data_config
from transformers import AutoModelForCausalLM, AutoTokenizer

cache, tokenizer, texts = sys.argv[1:]

def score(rank):
    distributed.init_process_group("gloo", "file://" + __file__ + ".group", rank=rank, world_size=2)
    data = lm_mixture_data_config({"code": cache}, {"code": 1}).open(96)
    (batch,) = torch.utils.data.DataLoader(TorchDataset(data, 8, 4, start_step=3), batch_size=None)
    targets = (batch["labels"] != -100).sum()
    distributed.all_reduce(targets)
    with torch.no_grad():
        outputs = [model(**inputs, num_items_in_batch=targets) for inputs in (batch, batch | {"use_cache": True})]
    losses = torch.stack([output.loss for output in outputs])
    distributed.all_reduce(losses)
    if rank == 0:
        loaded = AutoTokenizer.from_pretrained(tokenizer)
        ids = loaded(json.loads(texts))["input_ids"]
        print(json.dumps([*losses.tolist(), ids, loaded.batch_decode(ids), loaded.eos_token_id]), flush=True)

model = AutoModelForCausalLM.from_pretrained("model")
torch.multiprocessing.start_processes(score, nprocs=2, start_method="fork")
"""
TRAINERS = """
import json, os, torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from marin_data import DataError, TorchDataset, lm_mixture_data_config

def new_model(seen):
    torch.manual_seed(0)
    shape = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, **shape))
    model.register_forward_pre_hook(lambda _, __, inputs: seen.extend(inputs["input_ids"].tolist()), with_kwargs=True)
    return model

def under_trainer(data, checkpoint=None, feed=True, max_steps=3):
    seen, dataset = [], TorchDataset(data, 4, 6)
    settings = TrainingArguments(
        "out", max_steps=max_steps, per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=1,
        use_cpu=True, report_to=[], disable_tqdm=True,
    )
    trainer = Trainer(new_model(seen), settings, train_dataset=dataset)
    if feed:
        dataset.feed(trainer)
    trainer.train(checkpoint)
    return seen

def under_accelerate(data, resume=False, prepare_loader=False):
    seen, dataset, accelerator = [], TorchDataset(data, 4, 6), Accelerator(cpu=True)
    model, loader = accelerator.prepare(new_model(seen)), torch.utils.data.DataLoader(dataset, batch_size=None)
    accelerator.register_for_checkpointing(dataset)
    if resume:
        accelerator.load_state("state")
    for step, batch in enumerate(accelerator.prepare(loader) if prepare_loader else loader, dataset.start_step + 1):
        accelerator.backward(model(**{name: value.to(accelerator.device) for name, value in batch.items()}).loss)
        if step == 2:
            accelerator.save_state("state")
    return seen

def refusal(train, *arguments, **settings):
    try:
        train(*arguments, **settings)
    except DataError as error:
        return str(error)

def work(rank):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group("gloo", "file://" + __file__ + ".group", rank=rank, world_size=2)
    data = lm_mixture_data_config({"code": sys.argv[1]}, {"code": 1}).open(16)
    found = {
        "accelerate": under_accelerate(data),
        "accelerate, resumed": under_accelerate(data, resume=True),
        "prepared": refusal(under_accelerate, data, prepare_loader=True),
        "trainer": under_trainer(data),
        "trainer, resumed": under_trainer(data, "out/checkpoint-1"),
        "not fed": refusal(under_trainer, data, feed=False),
        "too long": refusal(under_trainer, data, max_steps=-1),
    }
    with open(f"rank-{rank}.json", "w") as file:
        json.dump(found, file)

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def run_in(variable, folder, code, *arguments):
    """Runs a script in another interpreter, lending it the packages of this one that it lacks."""
    if not (python := os.environ.get(variable)):
        pytest.skip(f"${variable} is not set")
    version = subprocess.check_output([python, "-c", "import sys; print(sys.implementation.cache_tag)"], text=True)
    if version.strip() != sys.implementation.cache_tag:
        pytest.skip(f"${variable} is another version of Python, and cannot borrow this one's packages")
    # Last, and only once transformers has looked for the libraries that it can use.
    (script := folder / "script.py").write_text(f"import sys, transformers\nsys.path += {sys.path!r}\n{code}")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.check_output([python, script, *arguments], cwd=folder, env=env, text=True, timeout=900)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Python's own source, in paragraphs, under a tokenizer that was learnt from it."""
    folder, files = tmp_path_factory.mktemp("code"), f"{sysconfig.get_path('stdlib')}/[a-p]*.py"
    reading = {"format": "text", "separator": "\n\n"}
    learn_tokenizer(LearnTokenizerConfig({"code": TextSource(files, **reading)}, {"code": 1}, 512, folder / "bpe"))
    return tokenize(TokenizeConfig(files, folder / "cache", folder / "bpe", **reading))


@pytest.fixture(scope="module")
def model():
    """Its weights are large, so that what a token attends to changes its loss."""
    fresh = init_model(ModelConfig(vocab_size=512, hidden_dim=32, num_layers=2, num_heads=2, head_dim=16, mlp_dim=64))
    return jax.tree.map(lambda weight: 3 * weight, fresh)


@pytest.mark.parametrize("variable", ["TRANSFORMERS_PYTHON", "TRANSFORMERS4_PYTHON"])
def test_transformers_on_two_ranks_gets_marin_trains_loss_and_the_same_ids(tmp_path, cache, model, variable):
    save_hf(model, tmp_path / "model")
    printed = run_in(variable, tmp_path, TWO_RANKS, cache.path, cache.tokenizer, json.dumps(TEXTS))
    loss, loss_across_documents, ids, decoded, eos = json.loads(printed.splitlines()[-1])

    data = lm_mixture_data_config({"code": cache}, {"code": 1}).open(96)
    batch = SimpleNamespace(rows=lambda start, stop: data.rows(24 + start, 24 + stop), num_rows=8, num_bytes=1)
    expected = evaluate(model, {"batch": batch}, compute_dtype="float32").loss
    assert loss == pytest.approx(expected, rel=1e-5)
    assert loss_across_documents != pytest.approx(expected, rel=1e-4)
    assert ids == [encoded.tolist() for encoded in TextEncoder(cache.tokenizer).encode(TEXTS)]
    assert (decoded, eos) == (TEXTS, cache.eos_id)


def test_trainer_and_accelerate_on_two_ranks_take_each_row_once_and_resume(tmp_path, cache):
    run_in("TRANSFORMERS_PYTHON", tmp_path, TRAINERS, cache.path)
    rows = lm_mixture_data_config({"code": cache}, {"code": 1}).open(16).rows(0, 24).tokens.reshape(6, 2, 2, 16)
    for rank in range(2):
        found, own = json.loads((tmp_path / f"rank-{rank}.json").read_text()), rows[:, rank].reshape(12, 16).tolist()
        assert found["trainer"] == found["accelerate"] == own
        assert found["trainer, resumed"] == found["accelerate, resumed"] == own[4:]
        assert "out of accelerator.prepare" in found["prepared"]
        assert "dataset.feed(trainer)" in found["not fed"]
        assert "max_steps to at most 3" in found["too long"]


def test_the_example_trains_transformers_models_and_forecasts(tmp_path, cache):
    example = Path(__file__).parents[1] / "experiments/examples/pytorch_sweep.py"
    printed = run_in("TRANSFORMERS_PYTHON", tmp_path, example.read_text(), cache.path)
    assert 2.5 < float(printed.partition("Expect ")[2].split()[0]) < 5
