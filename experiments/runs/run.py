"""A run as a value, and the step that trains it."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from marin_scaling import CandidateConfig, ModelShape, OptimizerSettings
from marin_steps import Resources, code_identity

from experiments.errors import LadderError
from experiments.runs.mixture import Mixture
from experiments.runs.training import Design, Numerics

_OUR_PACKAGES = ("marin_train", "marin_scaling", "experiments.runs")


@dataclass(frozen=True)
class Run:
    """All that decides a trained model. Making one trains nothing: a `Lab` does that, once."""

    data: Mixture
    model: Any
    """marin-train's `ModelConfig` or a class of your own. A recipe's `ModelShape` stands for Delphi's decoder."""
    optimizer: Any
    """One of marin-train's or your own. A recipe's `OptimizerSettings` stand for AdamH."""
    tokens: float
    """Rounded to whole steps."""
    _: KW_ONLY
    batch_size: int
    seq_len: int
    schedule: Any = None
    """In place of the optimizer's."""
    seed: int = 0
    """Of the initial weights."""
    z_loss: float | None = None
    numerics: Numerics = field(default_factory=Numerics)
    budget: float | None = None
    """The IsoFLOP budget that it was made to spend."""
    label: str = field(default="run", compare=False)
    """Whose run it is, in displays and tables. Like `role` and `resources`, it is in no fingerprint."""
    role: str = field(default="", compare=False)
    resources: Resources | None = field(default=None, compare=False)
    """In place of what the lab's hardware gives each run."""

    def __post_init__(self) -> None:
        if min(self.tokens, self.batch_size, self.seq_len) <= 0:
            raise LadderError("A run's tokens, batch_size and seq_len must all be above zero.")
        rows = self.batch_size * max(1, round(self.tokens / (self.batch_size * self.seq_len)))
        object.__setattr__(self, "tokens", rows * self.seq_len)

    @property
    def steps(self) -> int:
        return int(self.tokens) // (self.batch_size * self.seq_len)

    @property
    def flops(self) -> float:
        return float(self.tokens * self.model.flops_per_token(self.seq_len))

    @property
    def params(self) -> int:
        """Those that act on each token, which in a mixture of experts are fewer than `total_params`."""
        return int(self.model.params if isinstance(self.model, ModelShape) else self.model.active_parameter_count)

    @property
    def total_params(self) -> int:
        return int(self.model.params if isinstance(self.model, ModelShape) else self.model.parameter_count)

    @property
    def width(self) -> int:
        return int(getattr(self.model, "hidden_dim", None) or self.model.outer_weights()["embedding"].shape[-1])

    @property
    def learning_rate(self) -> float | None:
        """The peak, where the optimizer has a field of that name."""
        return getattr(self.optimizer, "learning_rate", None)

    @property
    def name(self) -> str:
        """It says neither which mixture nor which role, so a run that changes its role is reused."""
        return f"{compact(self.budget or self.flops)}-d{self.width}-s{self.seed}"

    @property
    def is_delphis(self) -> bool:
        """Whether a recipe's plain numbers say all of it."""
        is_plain = isinstance(self.model, ModelShape) and isinstance(self.optimizer, OptimizerSettings)
        return is_plain and self.schedule is None and self.z_loss is None

    @property
    def design(self) -> CandidateConfig | Design:
        """The model and its training, as the training step's config holds them."""
        numbers = self.model, self.optimizer, self.batch_size, self.steps, self.seq_len
        if self.is_delphis:
            return CandidateConfig(*numbers)
        parts = self.model, self.optimizer, self.schedule or getattr(self.optimizer, "schedule", None)
        return Design(*numbers, self.schedule, self.z_loss, own_code(type(part) for part in parts if part is not None))


def own_code(kinds: Iterable[type]) -> tuple[str, ...]:
    """A digest of each class that the user wrote."""
    return tuple(code_identity(kind, _OUR_PACKAGES) for kind in kinds if not kind.__module__.startswith(_OUR_PACKAGES))


def compact(flops: float) -> str:
    return f"{flops:g}".replace("+", "")
