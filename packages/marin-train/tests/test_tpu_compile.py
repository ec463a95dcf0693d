"""The real TPU compiler, on kernels and on whole steps. Nothing here runs on a TPU."""

import importlib.util
import os
from dataclasses import replace

import jax
import optax
import pytest
from marin_train import AdamH, MeshConfig, ModelConfig, TrainConfig, TrainError, compile_for_tpu
from marin_train._kernels.attention import attention
from marin_train._kernels.cross_entropy import choose_cross_entropy
from marin_train._parallel.tpu import TpuSlice

MODEL = ModelConfig(vocab_size=1000, hidden_dim=128, num_layers=2, num_heads=2, head_dim=128, mlp_dim=256)
CONFIG = TrainConfig(MODEL, AdamH(0.01, 0.01), batch_size=4, steps=10, z_loss=1e-4)
needs_libtpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("v4-8", (2, 2, 1)),
        ("v4-32", (2, 2, 4)),
        ("v4-128", (4, 4, 4)),
        ("v4-512", (4, 8, 8)),
        ("V4-1024", (8, 8, 8)),
        ("v5p:4x4x12", (4, 4, 12)),
        ("v5litepod-8", (2, 4)),
        ("v6e-1", (1, 1)),
        ("v6e-256", (16, 16)),
    ],
)
def test_slice_names(name, shape):
    assert TpuSlice.named(name).shape == shape


@pytest.mark.parametrize(
    "name", ["h100", "v4", "v4-0", "v4-4", "v4-9", "v4-100", "v6e-2", "v6e-512", "v4:2x2", "v5e:0x2"]
)
def test_a_slice_that_does_not_exist_is_named(name):
    with pytest.raises(TrainError, match=f'slice "{name}"'):
        compile_for_tpu(CONFIG, 128, name)


def test_a_missing_libtpu_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TrainError, match=r"marin-train\[tpu\]"):
        compile_for_tpu(CONFIG, 128, "v4-8")


def test_the_kernels_lower_for_a_tpu_without_libtpu():
    """Lowering checks block shapes and operations. Only the compiler checks memory."""

    def loss(q, k, v, head, ids, weights):
        hidden = attention(q, k, v, ids, "tpu").reshape(1024, 512)
        return choose_cross_entropy("tpu").run(hidden, head, ids[0], weights, 1e-4)[0]

    q, kv = ((1, 1024, 4, 128), "bfloat16"), ((1, 1024, 2, 128), "bfloat16")
    shapes = q, kv, kv, ((1100, 512), "bfloat16"), ((1, 1024), "int32"), ((1024,), "float32")
    export = jax.export.export(jax.jit(jax.grad(loss, (0, 1, 2, 3))), platforms=["tpu"])
    assert export(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).mlir_module().count("@tpu_custom_call") == 5


def compile_on(slice_name, function, *shapes):
    chip = jax.sharding.make_single_device_sharding(TpuSlice.named(slice_name).devices()[0])
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(*shape, sharding=chip) for shape in shapes)).compile()


@pytest.mark.full
@needs_libtpu
@pytest.mark.parametrize(
    ("slice_name", "tokens", "vocab", "width", "dtype"),
    [
        ("v4-8", 4096, 128_256, 5376, "bfloat16"),
        ("v5p-8", 2048, 1100, 1024, "bfloat16"),
        ("v6e-1", 2048, 1100, 1024, "bfloat16"),
        ("v4-8", 63, 267, 32, "float32"),
    ],
)
def test_cross_entropy_compiles_without_the_full_logits(slice_name, tokens, vocab, width, dtype):
    gradient = jax.value_and_grad(choose_cross_entropy("tpu").run, (0, 1), has_aux=True)
    per_token = [((tokens,), "int32"), ((tokens,), "float32"), ((), "float32")]
    compiled = compile_on(slice_name, gradient, ((tokens, width), dtype), ((vocab, width), dtype), *per_token)
    assert compiled.as_text().count('"tpu_custom_call"') >= 2
    if vocab > 100_000:
        assert compiled.memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 5


@pytest.mark.full
@needs_libtpu
@pytest.mark.parametrize(("slice_name", "head_dim"), [("v4-8", 128), ("v5p-8", 128), ("v6e-1", 64)])
def test_attention_compiles_without_the_square_of_the_length(slice_name, head_dim):
    seq = 8192
    gradient = jax.grad(lambda *arguments: attention(*arguments, "tpu").astype("float32").sum(), (0, 1, 2))
    q, kv = ((1, seq, 4, head_dim), "bfloat16"), ((1, seq, 2, head_dim), "bfloat16")
    compiled = compile_on(slice_name, gradient, q, kv, kv, ((1, seq), "int32"))
    assert compiled.as_text().count('"tpu_custom_call"') == 3
    assert compiled.memory_analysis().temp_size_in_bytes < seq * seq * 4 / 2


@pytest.mark.full
@needs_libtpu
def test_a_sharded_step_compiles_and_leaves_this_process_as_it_was():
    before = dict(os.environ)
    report = compile_for_tpu(replace(CONFIG, mesh=MeshConfig(fsdp=2, tensor=2)), 256, "v4-8")
    assert (report.fits, report.chips, report.execution["platform"]) == (True, 4, "tpu")
    assert 12 * MODEL.parameter_count / 4 < report.peak_bytes < 2**28
    assert dict(os.environ) == before


@pytest.mark.full
@needs_libtpu
def test_a_step_that_is_too_large_reports_its_size():
    deep = replace(MODEL, num_layers=30_000)
    config = replace(CONFIG, model=deep, optimizer=optax.sgd(0.1), batch_size=1, remat="full")
    report = compile_for_tpu(config, 128, "v5e-1")
    assert not report.fits
    assert report.peak_bytes > 4 * deep.parameter_count > report.capacity_bytes
