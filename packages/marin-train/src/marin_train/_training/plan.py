"""Turns a config's automatic settings into a mesh, a precision, a microbatch and a choice of rematerialisation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from marin_train._errors import TrainError
from marin_train._model.compute import Compute, Remat
from marin_train._model.config import ModelConfig
from marin_train._parallel.hardware import Device, device_memory, has_fast_bfloat16
from marin_train._parallel.sharding import AXES, make_mesh
from marin_train._training.config import TrainConfig

_STATE_BYTES = 20  # For each weight, in float32: itself, two moments, a gradient and the sum of gradients.
_USABLE = 0.85  # Of a device's memory.
_CPU_ACTIVATION_BYTES = 4 << 30
_MICROBATCH_TOKENS = {"cpu": 512, "gpu": 32768, "tpu": 32768}  # A CPU wants its caches; the others want to be full.
_CALL_FLOPS = {"cpu": 2e10, "gpu": 2e13, "tpu": 2e13}  # A fraction of a second, which dwarfs the cost of a call.
_MAX_STEPS_PER_CALL = 256
# On a CPU each call maps its scratch memory afresh, and in bfloat16 the page faults cost up to a tenth of a step. So
# a few steps share them, while the call stays within some seconds.
_CPU_SHARED_STEPS, _CPU_SHARED_FLOPS = 4, 1.5e12
# LLVM's higher levels take longer and gain nothing on these loops. A CPU with narrower vectors ignores the width.
_CPU_OPTIONS = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}


@dataclass(frozen=True)
class Plan:
    """All that the compiled programs depend on, the optimizer's rule aside."""

    model: ModelConfig
    mesh: Mesh
    compute: Compute
    batch_size: int
    seq_len: int
    microbatch_rows: int
    steps_per_call: int

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        return _CPU_OPTIONS if self.compute.platform == "cpu" else None

    def summary(self) -> dict[str, str | int]:
        return {
            "platform": self.compute.platform,
            "compute_dtype": self.compute.dtype,
            "remat": self.compute.remat,
            "microbatch_size": self.microbatch_rows,
            **{f"mesh/{axis}": size for axis, size in self.mesh.shape.items()},
        }


def make_plan(config: TrainConfig, seq_len: int, devices: Sequence[Device], memory_bytes: int | None = None) -> Plan:
    """`memory_bytes` is one device's. It must be given for devices that are absent."""
    if seq_len < 2:
        raise TrainError(f"A row needs at least 2 tokens, one to read and one to predict, but seq_len is {seq_len}.")
    model, platform = config.model, devices[0].platform
    if memory_bytes is None:
        local = next(device for device in devices if device.process_index == device.client.process_index())
        # A CPU has no limit of its own. It must hold the state whatever the plan, so only the activations are bounded.
        state = _bytes_needed(model, Compute(remat="full"), tokens=0)
        memory_bytes = device_memory(local) or int((state + _CPU_ACTIVATION_BYTES) / _USABLE)
    data, fsdp, tensor = shape = _mesh_shape(config, seq_len, devices, memory_bytes)

    dtype: str = config.compute_dtype
    if dtype == "auto":  # A CPU spends more on converting narrow matrices than it saves on their products.
        wide = platform != "cpu" or model.hidden_dim >= 128
        dtype = "bfloat16" if wide and has_fast_bfloat16(devices[0]) else "float32"

    rows = config.batch_size // (data * fsdp)
    if config.microbatch_size is not None and rows % config.microbatch_size:
        raise TrainError(f"microbatch_size ({config.microbatch_size}) must divide the {rows} rows that a device takes.")
    # Where a CPU's products are faster, more tokens must share the cost of adding up the gradients.
    tokens = _MICROBATCH_TOKENS[platform] * (2 if (platform, dtype) == ("cpu", "bfloat16") else 1)
    most = max(1, tokens * tensor // seq_len)
    sizes = [config.microbatch_size] if config.microbatch_size else [n for n in _divisors(rows)[::-1] if n <= most]
    remats: list[Remat] = ["matmuls", "full"]
    options = [
        (Compute(dtype, platform, remat, fsdp, tensor), size)
        for remat in (remats if config.remat == "auto" else [config.remat])
        for size in sizes
    ]
    fitting = [(c, size) for c, size in options if _bytes_needed(model, c, size * seq_len) < _USABLE * memory_bytes]
    compute, size = fitting[0] if fitting else options[-1]

    step_flops = model.flops_per_token(seq_len) * config.batch_size * seq_len / math.prod(shape)
    steps_per_call = max(1, min(_MAX_STEPS_PER_CALL, int(_CALL_FLOPS[platform] / step_flops)))
    if (platform, dtype) == ("cpu", "bfloat16"):
        steps_per_call = max(steps_per_call, min(_CPU_SHARED_STEPS, int(_CPU_SHARED_FLOPS / step_flops)))
    mesh = make_mesh(devices[: math.prod(shape)], shape)
    return Plan(model, mesh, compute, config.batch_size, seq_len, size, steps_per_call)


def _mesh_shape(config: TrainConfig, seq_len: int, devices: Sequence[Device], memory: int) -> tuple[int, int, int]:
    """Of the meshes that divide the work evenly: the most devices, then the least traffic that memory allows."""
    model, asked = config.model, [getattr(config.mesh, axis) for axis in AXES]
    by_tensor = math.gcd(model.kv_heads, model.mlp_dim, seq_len)
    # A lone host may leave some of its devices out, but a host with none could take no part.
    may_idle = len({device.process_index for device in devices}) == 1 and (devices[0].platform == "cpu" or all(asked))
    shapes = [
        (rows // fsdp, fsdp, tensor)
        for tensor in _divisors(by_tensor)
        for rows in _divisors(config.batch_size)
        for fsdp in _divisors(math.gcd(rows, model.hidden_dim))
        if rows * tensor == len(devices) or (may_idle and rows * tensor < len(devices))
    ]
    shapes = [shape for shape in shapes if all(want in (None, size) for want, size in zip(asked, shape, strict=True))]
    if not shapes:
        raise TrainError(
            f"No mesh of {len(devices)} devices suits {config.mesh}. data × fsdp must divide the batch size "
            f"({config.batch_size}), fsdp must divide hidden_dim ({model.hidden_dim}), and tensor must divide the key "
            f"heads ({model.kv_heads}), mlp_dim ({model.mlp_dim}) and the row length ({seq_len})."
        )
    split_weights = model.parameter_count * _STATE_BYTES > memory / 4 and devices[0].platform != "cpu"
    # Cores that a CPU mesh leaves out still serve as threads, which beats splitting the heads.
    on_cpu = devices[0].platform == "cpu"
    return max(shapes, key=lambda s: (-s[2] * on_cpu, math.prod(s), -s[2], s[1] if split_weights else s[0]))


def _bytes_needed(model: ModelConfig, compute: Compute, tokens: int) -> float:
    """A rough, high estimate for one device. `compile_for_tpu` gives the compiler's own figure."""
    size = 2 if compute.dtype == "bfloat16" else 4
    heads = (model.num_heads + 2 * model.kv_heads) * model.head_dim
    products = size * (3 * heads + 2 * model.mlp_dim + model.hidden_dim) + 8 * model.hidden_dim
    everything = products + 4 * (4 * model.hidden_dim + 2 * heads + 4 * model.mlp_dim)
    kept = {"none": everything, "matmuls": products, "full": 4 * model.hidden_dim}[compute.remat]
    activations = tokens * (model.num_layers * kept + 2 * everything) / compute.tensor

    table, layer = model.vocab_size * model.hidden_dim, model.layer_matrix_size / compute.tensor
    state = _STATE_BYTES * (2 * table + model.num_layers * layer) / compute.fsdp
    gathered = (8 + size) * (table + 2 * layer) + size * layer * model.num_layers * (compute.remat == "none")
    return activations + state + gathered


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
