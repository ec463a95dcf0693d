"""Import and export, by round trip here and against real transformers in the full tests."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from marin_train._errors import TrainError
from marin_train._hf.load import load_hf
from marin_train._hf.save import save_hf
from marin_train._model.config import ModelConfig
from marin_train._model.rope import Llama3Scaling, Rope
from marin_train._model.sampling import generate
from marin_train._model.transformer import build_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = ModelConfig(50, 32, 2, num_heads=4, head_dim=16, mlp_dim=48, num_kv_heads=2, max_positions=65536)
LLAMA = dataclasses.replace(QWEN, qk_norm=False, tie_embeddings=True, rope=Rope(20_000.0, None), norm_eps=1e-3)
LLAMA3 = dataclasses.replace(LLAMA, tie_embeddings=False, rope=Rope(1000.0, Llama3Scaling(4.0, 2.0, 8.0, 256)))


def random_model(config):
    """Norm weights differ from one, so that two of them cannot be swapped unseen."""
    random = np.random.default_rng(0)
    return build_model(
        config, lambda name, shape: jnp.asarray(random.normal(name.endswith("_norm"), 0.2, shape).astype(np.float32))
    )


def assert_same(ours, theirs):
    assert ours.config == theirs.config
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True), ours, theirs)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("config", [QWEN, LLAMA, LLAMA3])
def test_round_trip_whole_then_sharded_then_whole(tmp_path, config):
    model = random_model(config)
    for max_shard_bytes, sharded in [(10**9, False), (20_000, True), (10**9, False)]:
        save_hf(model, tmp_path, max_shard_bytes=max_shard_bytes)
        assert_same(load_hf(tmp_path), model)
        assert (tmp_path / "model.safetensors.index.json").exists() == sharded
        assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == sharded


def test_round_trip_through_a_url_in_bfloat16():
    model = random_model(QWEN)
    save_hf(model, "memory://exports/qwen", dtype="bfloat16", max_shard_bytes=20_000)
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), model)
    assert_same(load_hf("memory://exports/qwen", dtype="bfloat16"), rounded)
    assert_same(load_hf("memory://exports/qwen"), jax.tree.map(lambda x: x.astype(np.float32), rounded))


@pytest.mark.parametrize("dropped", [["rope_parameters"], ["rope_theta", "rope_scaling"]], ids=["4", "5"])
def test_rope_is_read_from_the_keys_of_either_transformers(tmp_path, dropped):
    save_hf(random_model(LLAMA3), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - dropped}))
    assert load_hf(tmp_path).config == LLAMA3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type is 'yarn'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "32"}, "config.json .*hidden_dim must be a whole number"),
        ({"rope_scaling": "llama3"}, "config.json .*wrong kind"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "config.json .*has no 'factor'"),
        ({"num_hidden_layers": 1}, "no place for.*model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor .model.layers.2"),
        ({"intermediate_size": 64}, r"gate_proj.*\(48, 32\).*\(64, 32\)"),
        ({"tie_word_embeddings": True}, "head and embedding differ"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(tmp_path, change, message):
    save_hf(random_model(QWEN), tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(TrainError, match=message):
        load_hf(tmp_path)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_table_may_be_stored_as_the_head(tmp_path, keep_embedding):
    model = random_model(LLAMA)
    save_hf(model, tmp_path)
    tensors = safetensors.numpy.load((tmp_path / "model.safetensors").read_bytes())
    tensors["lm_head.weight"] = (tensors.get if keep_embedding else tensors.pop)("model.embed_tokens.weight")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert_same(load_hf(tmp_path), model)


def test_broken_folders_are_named(tmp_path):
    save_hf(random_model(QWEN), tmp_path, max_shard_bytes=20_000)
    first = min(tmp_path.glob("*.safetensors"))
    for harm, message in [
        (lambda: os.truncate(first, 1000), f"{first.name} .* is cut short"),
        (first.unlink, f"has no {first.name}"),
        (lambda: edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../a"}), "outside its folder"),
        ((tmp_path / "model.safetensors.index.json").unlink, "has neither"),
        (lambda: (tmp_path / "config.json").write_text("{"), "not valid JSON"),
        ((tmp_path / "config.json").unlink, "has no config.json"),
    ]:
        harm()
        with pytest.raises(TrainError, match=message):
            load_hf(tmp_path)
    with pytest.raises(TrainError, match="There is no folder"):
        load_hf(str(tmp_path / "absent"))


def test_a_missing_hub_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(TrainError, match=r"marin-train\[hub\]"):
        load_hf(SMOL)


def write_tokenizer(folder, end_of_turn):
    folder.mkdir()
    added = [{"id": 2, "content": "<s>"}, {"id": 3, "content": "</s>"}, {"id": end_of_turn, "content": "<|eot_id|>"}]
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0, "b": 1}}, "added_tokens": added}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}, "eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|eot_id|>")
    return folder


def test_an_export_ships_the_template_and_stops_at_end_of_turn(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", end_of_turn=49)
    save_hf(random_model(QWEN), tmp_path / "out", tokenizer=tokenizer, stop_ids=[7, 3])
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (tokenizer / name).read_bytes()
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation == {"bos_token_id": 2, "eos_token_id": [3, 49, 7]}


def test_a_tokenizer_that_is_in_the_folder_already_keeps_its_stop_ids(tmp_path):
    folder = write_tokenizer(tmp_path / "out", end_of_turn=49)
    save_hf(random_model(QWEN), folder)
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [3, 49]
    with pytest.raises(TrainError, match="stop id 50 is outside"):
        save_hf(random_model(QWEN), folder, stop_ids=[50])


def test_a_cached_hub_model_loads_offline(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    model, commit, cached = random_model(QWEN), "a" * 40, tmp_path / "models--owner--model"
    save_hf(model, cached / "snapshots" / commit, max_shard_bytes=20_000)
    for name, text in {"refs/main": commit, f".no_exist/{commit}/model.safetensors": ""}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    assert_same(load_hf("owner/model"), model)
    with pytest.raises(TrainError, match="There is no folder owner/other, and the Hub did not give"):
        load_hf("owner/other")


def test_a_tokenizer_too_large_for_the_model_is_refused_before_anything_is_replaced(tmp_path):
    model = random_model(QWEN)
    save_hf(model, tmp_path / "out")
    with pytest.raises(TrainError, match=r"51 ids and the model has 50.*grow_vocabulary"):
        save_hf(model, tmp_path / "out", tokenizer=write_tokenizer(tmp_path / "tokenizer", end_of_turn=50))
    assert_same(load_hf(tmp_path / "out"), model)


def run_transformers(variable, folders):
    if variable not in os.environ:
        pytest.skip(f"${variable} does not name a Python that has transformers")
    script = Path(__file__).with_name("transformers_side.py")
    result = subprocess.run([os.environ[variable], script, *folders], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.full
@pytest.mark.parametrize("variable", ["TRANSFORMERS_PYTHON", "TRANSFORMERS4_PYTHON"])
def test_transformers_agrees_on_our_exports_at_long_positions(tmp_path, variable):
    tokens = np.random.default_rng(0).integers(0, 50, (1, 2048))
    models = {tmp_path / str(number): random_model(config) for number, config in enumerate([QWEN, LLAMA, LLAMA3])}
    for folder, model in models.items():
        save_hf(model, folder / "ours", max_shard_bytes=20_000)
        np.save(folder / "tokens.npy", tokens)
    run_transformers(variable, models)
    for folder, model in models.items():
        np.testing.assert_allclose(model(tokens), np.load(folder / "logits.npy"), atol=2e-3)
        assert generate(model, tokens[:, :12], max_new_tokens=8, temperature=0) == [
            list(np.load(folder / "greedy.npy"))
        ]
        assert_same(load_hf(folder / "theirs"), model)
    unscaled = random_model(dataclasses.replace(QWEN, rope=Rope(scaling=None)))
    assert np.abs(unscaled(tokens) - np.load(tmp_path / "0/logits.npy")).max() > 0.02, "these positions test nothing"


@pytest.mark.full
def test_smollm2_gives_the_logits_of_transformers(tmp_path):
    pytest.importorskip("huggingface_hub")
    tokens = np.random.default_rng(0).integers(0, 8000, (1, 64))
    np.save(tmp_path / "tokens.npy", tokens)
    (tmp_path / "source.txt").write_text(SMOL)
    run_transformers("TRANSFORMERS_PYTHON", [tmp_path])
    model = load_hf(SMOL)
    error = np.abs(model(tokens) - np.load(tmp_path / "logits.npy")).max()
    print(f"largest difference in logits: {error:.1e}")
    assert error < 2e-3
    greedy = generate(model, tokens[:, :12], max_new_tokens=8, temperature=0, stop_ids=[2])
    assert greedy == [list(np.load(tmp_path / "greedy.npy"))]
