"""All that is known of TPUs: each generation's figures, and slices by name, which need not exist."""

import math
import re
from dataclasses import dataclass
from typing import Any

from jax.experimental import topologies

from marin_train._errors import TrainError


@dataclass(frozen=True)
class Generation:
    device_kind: str
    peak_tflops: int  # Dense bfloat16, from Google's data sheets.
    usable_gib: float  # What the compiler allows a program: a chip's HBM, less what the runtime keeps.
    cores: int  # A slice's name counts cores. Where a chip has two, they act as one device.
    axes: int
    most_chips: int
    scoped_vmem_kib: int | None = None  # What one fusion may use, where Marin raises it above the default.

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_tpu_scoped_vmem_limit_kib": self.scoped_vmem_kib} if self.scoped_vmem_kib else {}


_GENERATIONS = {
    "v4": Generation("TPU v4", 275, 30.75, cores=2, axes=3, most_chips=4096),
    "v5p": Generation("TPU v5", 459, 95.74, cores=2, axes=3, most_chips=8960, scoped_vmem_kib=50_000),
    "v5e": Generation("TPU v5 lite", 197, 15.75, cores=1, axes=2, most_chips=256, scoped_vmem_kib=50_000),
    "v6e": Generation("TPU v6 lite", 918, 31.25, cores=1, axes=2, most_chips=256, scoped_vmem_kib=98_304),
}
_NAME = re.compile(r"(?P<generation>v4|v5p|v5e|v6e)(?:-(?P<cores>\d+)|:(?P<shape>\d+(?:x\d+)+))")


def generation_of(device_kind: str) -> Generation | None:
    """Some runtimes give a generation's short name, as in "TPU v5p"."""
    return next((g for name, g in _GENERATIONS.items() if device_kind in (g.device_kind, f"TPU {name}")), None)


@dataclass(frozen=True)
class TpuSlice:
    generation: str
    shape: tuple[int, ...]

    @staticmethod
    def named(name: str) -> "TpuSlice":
        match = _NAME.fullmatch(name.strip().lower().replace("v5litepod", "v5e"))
        if match is None:
            raise TrainError(
                f'Unknown TPU slice "{name}". Give a generation ({", ".join(_GENERATIONS)}) with a size, '
                'as in "v4-128", or with a topology, as in "v5p:4x4x12".'
            )
        generation = _GENERATIONS[match["generation"]]
        if match["shape"]:
            shape = tuple(map(int, match["shape"].split("x")))
        else:
            shape = _squarest(int(match["cores"]) / generation.cores, generation.axes)
        chips = math.prod(shape)
        whole_hosts = len(shape) == generation.axes and shape[0] % 2 == shape[1] % 2 == 0
        if not (whole_hosts and 0 < chips <= generation.most_chips) and not (shape == (1, 1) and generation.axes == 2):
            raise TrainError(
                f'There is no TPU slice "{name}". Sizes are powers of two, from {8 if generation.cores == 2 else 4} to '
                f'{generation.cores * 2 ** int(math.log2(generation.most_chips))}; give others as in "v5p:4x4x12".'
            )
        return TpuSlice(match["generation"], shape)

    @property
    def capacity_bytes(self) -> int:
        return int(_GENERATIONS[self.generation].usable_gib * 2**30)

    def devices(self) -> list[Any]:
        """Loads libtpu, which must have been told not to look for real hardware."""
        shape = (2, 2) if self.shape == (1, 1) else self.shape  # libtpu describes whole hosts only.
        options = {"chip_config_name": "megacore"} if _GENERATIONS[self.generation].cores == 2 else {}
        topology = topologies.get_topology_desc(f"{self.generation}:{'x'.join(map(str, shape))}", "tpu", **options)
        return topology.devices[: math.prod(self.shape)]


def _squarest(chips: float, axes: int) -> tuple[int, ...]:
    """The usual topology of a power of two: 2x2x1, 2x2x2, 2x2x4, 2x4x4 and so on. Empty for any other number."""
    if chips < 1 or not math.log2(chips).is_integer():
        return ()
    shape = tuple(2 ** ((int(math.log2(chips)) + axis) // axes) for axis in range(axes))
    return (2, 2, 1) if shape == (1, 2, 2) else shape
