"""TPU slices: what a name stands for, and the smallest that holds a run."""

from typing import NamedTuple

from marin_scaling._errors import ScalingError
from marin_scaling._recipes.candidate import CandidateConfig

# The estimate leaves out logits, gathered weights and the compiler's own buffers.
_USABLE_SHARE = 0.5
_CHIPS_PER_HOST = 4  # In every slice of several hosts.


class _Generation(NamedTuple):
    chip_bytes: float
    units_per_chip: int  # The number in a slice's name counts cores on v4 and v5p, and chips on the others.
    most_chips_on_one_host: int
    chips: tuple[int, ...]


_GENERATIONS = {
    "v4": _Generation(32 * 2**30, 2, 4, tuple(2**n for n in range(2, 13))),
    "v5p": _Generation(95 * 2**30, 2, 4, tuple(2**n for n in range(2, 13))),
    "v5e": _Generation(16e9, 1, 8, (1, *(2**n for n in range(2, 9)))),
    "v6e": _Generation(32e9, 1, 8, (1, *(2**n for n in range(2, 9)))),
}


class TpuSlice(NamedTuple):
    """`accelerator` is the name that Google Cloud, and so Ray's label, has for it: v5e is "v5litepod" there."""

    name: str
    accelerator: str
    generation: str
    chips: int
    hosts: int
    chips_per_host: int


def tpu_slice(name: str) -> TpuSlice:
    """What a name such as "v4-128" or "v5litepod-8" stands for."""
    usual = name.strip().lower().replace("v5litepod", "v5e")
    generation = usual.partition("-")[0]
    _, units_per_chip, most_on_one_host, sizes = _generation(generation)
    known = {f"{generation}-{chips * units_per_chip}": chips for chips in sizes}
    if usual not in known:
        raise ScalingError(f"There is no TPU slice {name!r}. Choose from {', '.join(known)}.")
    chips = known[usual]
    per_host = chips if chips <= most_on_one_host else _CHIPS_PER_HOST
    return TpuSlice(usual, usual.replace("v5e", "v5litepod"), generation, chips, chips // per_host, per_host)


def choose_tpu_slice(candidate: CandidateConfig, generation: str = "v4") -> str:
    """The smallest slice, such as "v4-128", with twice `candidate.memory_bytes`. A larger one finishes sooner."""
    chip_bytes, units_per_chip, _, sizes = _generation(generation)
    for chips in sizes:
        if candidate.memory_bytes <= _USABLE_SHARE * chip_bytes * chips:
            return f"{generation}-{chips * units_per_chip}"
    raise ScalingError(
        f"The run needs about {candidate.memory_bytes / _USABLE_SHARE / 1e12:.1f} TB, more than "
        f"{generation}-{sizes[-1] * units_per_chip} has. Choose another generation or a smaller batch."
    )


def _generation(name: str) -> _Generation:
    if name not in _GENERATIONS:
        raise ScalingError(f"Unknown TPU generation {name!r}. Choose from {', '.join(_GENERATIONS)}.")
    return _GENERATIONS[name]
