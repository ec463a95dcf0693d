"""The smallest TPU slice that holds a run."""

from typing import NamedTuple

from marin_scaling._errors import ScalingError
from marin_scaling._recipes.candidate import CandidateConfig

# The estimate leaves out logits, gathered weights and the compiler's own buffers.
_USABLE_SHARE = 0.5


class _Generation(NamedTuple):
    chip_bytes: float
    units_per_chip: int  # The number in a slice's name counts cores on v4 and v5p, and chips on the others.
    chips: tuple[int, ...]


_GENERATIONS = {
    "v4": _Generation(32 * 2**30, 2, tuple(2**n for n in range(2, 13))),
    "v5p": _Generation(95 * 2**30, 2, tuple(2**n for n in range(2, 13))),
    "v5e": _Generation(16e9, 1, (1, *(2**n for n in range(2, 9)))),
    "v6e": _Generation(32e9, 1, (1, *(2**n for n in range(2, 9)))),
}


def choose_tpu_slice(candidate: CandidateConfig, generation: str = "v4") -> str:
    """The smallest slice, such as "v4-128", with twice `candidate.memory_bytes`. A larger one finishes sooner."""
    if generation not in _GENERATIONS:
        raise ScalingError(f"Unknown TPU generation {generation!r}. Choose from {', '.join(_GENERATIONS)}.")
    chip_bytes, units_per_chip, sizes = _GENERATIONS[generation]
    for chips in sizes:
        if candidate.memory_bytes <= _USABLE_SHARE * chip_bytes * chips:
            return f"{generation}-{chips * units_per_chip}"
    raise ScalingError(
        f"The run needs about {candidate.memory_bytes / _USABLE_SHARE / 1e12:.1f} TB, more than "
        f"{generation}-{sizes[-1] * units_per_chip} has. Choose another generation or a smaller batch."
    )
