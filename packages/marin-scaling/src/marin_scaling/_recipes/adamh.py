"""Delphi's "completed AdamH" recipe: from a width and a budget to a whole training run."""

import math
from dataclasses import dataclass, fields

from marin_scaling._errors import ScalingError
from marin_scaling._recipes.candidate import CandidateConfig, ModelShape, OptimizerSettings
from marin_scaling._records import positive

_MAY_BE_ZERO = {"depth_slope", "token_exponent", "beta1", "min_beta2", "z_loss", "warmup", "decay"}
_BOUNDS = [
    ("min_width", "max_width"),
    ("min_layers", "max_layers"),
    ("min_batch", "max_batch"),
    ("min_beta2", "max_beta2"),
    ("param_limit", "max_params"),
]


@dataclass(frozen=True, kw_only=True)
class CompletedAdamH:
    """The defaults are Delphi's. Below, d is the width, B the batch in sequences, T the tokens and C the budget."""

    vocab_size: int = 128_256
    head_dim: int = 128
    mlp_ratio: int = 4

    # Layers: round(d / (depth_base + depth_slope * log2 d)), within the bounds.
    depth_base: float = 55.0
    depth_slope: float = 4.0
    min_layers: int = 1
    max_layers: int = 1024

    # Widths: those listed, or else a range that is coarser for budgets above `coarse_above`.
    widths: tuple[int, ...] | None = None
    min_width: int = 512
    max_width: int = 2**17
    width_step: int = 128
    coarse_width_step: int = 256
    coarse_above: float = 2e19

    # Parameters: at most param_limit * sqrt(C / param_limit_budget), itself within [param_limit, max_params].
    max_tokens_per_param: float = 250.0
    param_limit: float = 12e9
    param_limit_budget: float = 3e20
    max_params: float = 1e12

    # Batch: the smallest power of two that takes at most `target_steps`. A width whose batch is out of bounds is
    # dropped, or with `clamp_batch` takes the nearer bound.
    target_steps: int = 2**16
    min_steps: int = 1
    min_batch: int = 8
    max_batch: int = 8192
    clamp_batch: bool = False

    # The settings that were tuned at the reference batch and tokens. `optimizer` carries them to other runs.
    reference_batch: int = 64
    reference_tokens: float = 2.5e9
    learning_rate: float = 0.0063
    token_exponent: float = 0.3
    adam_lr: float = 0.000656
    epsilon: float = 1.85e-8
    beta2: float = 0.9999
    max_learning_rate: float = 0.01
    max_adam_lr: float = 0.01
    min_beta2: float = 0.9
    max_beta2: float = 0.9999

    # The same for every run.
    beta1: float = 0.9
    max_grad_norm: float = 0.1
    z_loss: float = 1e-7
    warmup: float = 0.1
    decay: float = 0.2

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type in (int, float):
                object.__setattr__(self, field.name, _checked(field.name, getattr(self, field.name), field.type is int))
        for low, high in _BOUNDS:
            if getattr(self, low) > getattr(self, high):
                raise ScalingError(f"{low} ({getattr(self, low):g}) is above {high} ({getattr(self, high):g}).")
        if max(self.beta1, self.beta2, self.max_beta2) >= 1:
            raise ScalingError("beta1, beta2 and max_beta2 must be below 1.")
        if self.warmup + self.decay > 1:
            raise ScalingError("warmup and decay are fractions of the run, and must not add up to more than 1.")

        if self.widths is None:
            multiples = [(name, getattr(self, name)) for name in ("min_width", "width_step", "coarse_width_step")]
        else:
            object.__setattr__(self, "widths", tuple(sorted({_checked("widths", w, True) for w in self.widths})))
            multiples = [("widths", width) for width in self.widths]
            if not multiples:
                raise ScalingError("widths is empty. List some, or leave it out to use the range from min_width.")
        for name, width in multiples:
            self._check_whole_heads(name, width)

    def shape(self, hidden_dim: int) -> ModelShape:
        self._check_whole_heads("hidden_dim", hidden_dim)
        layers = round(hidden_dim / (self.depth_base + self.depth_slope * math.log2(hidden_dim)))
        return ModelShape(
            hidden_dim=hidden_dim,
            num_layers=min(max(layers, self.min_layers), self.max_layers),
            num_heads=hidden_dim // self.head_dim,
            head_dim=self.head_dim,
            mlp_dim=self.mlp_ratio * hidden_dim,
            vocab_size=self.vocab_size,
        )

    def optimizer(self, batch_size: int, tokens: float) -> OptimizerSettings:
        batch = positive("batch_size", batch_size) / self.reference_batch
        brevity = self.reference_tokens / positive("tokens", tokens)
        learning_rate = self.learning_rate * math.sqrt(batch) * brevity**self.token_exponent
        return OptimizerSettings(
            learning_rate=min(learning_rate, self.max_learning_rate),
            adam_lr=min(self.adam_lr * math.sqrt(batch * brevity), self.max_adam_lr),
            epsilon=self.epsilon / math.sqrt(batch * brevity),
            beta1=self.beta1,
            beta2=min(max(self.beta2**batch, self.min_beta2), self.max_beta2),
            max_grad_norm=self.max_grad_norm,
            z_loss=self.z_loss,
            warmup=self.warmup,
            decay=self.decay,
        )

    def candidate(self, hidden_dim: int, budget: float, seq_len: int, batch_size: int | None = None) -> CandidateConfig:
        """The run of this width that spends `budget`, whether or not `candidates` would list it.

        Another `batch_size` keeps the tokens of the recipe's own choice, as Delphi's targets did.
        """
        shape = self.shape(hidden_dim)
        tokens = self._tokens(shape, budget, seq_len)
        own_batch = self._clamped(self._batch(tokens, seq_len))
        sequences = own_batch * max(1, round(tokens / (own_batch * seq_len)))
        batch_size = own_batch if batch_size is None else batch_size
        steps = max(1, round(sequences / positive("batch_size", batch_size)))
        optimizer = self.optimizer(batch_size, batch_size * seq_len * steps)
        return CandidateConfig(shape, optimizer, batch_size, steps, seq_len)

    def candidates(self, budget: float, seq_len: int) -> list[CandidateConfig]:
        """Every run that the recipe allows at `budget`, by rising width."""
        growth = math.sqrt(positive("budget", budget) / self.param_limit_budget)
        most_params = min(self.param_limit * max(growth, 1.0), self.max_params)
        step = self.coarse_width_step if budget > self.coarse_above else self.width_step
        allowed = []
        for width in self.widths or range(self.min_width, self.max_width + 1, step):
            shape = self.shape(width)
            if shape.params > most_params:
                break
            tokens = self._tokens(shape, budget, seq_len)
            batch = self._batch(tokens, seq_len)
            if (
                tokens <= self.max_tokens_per_param * shape.params
                and (self.clamp_batch or batch == self._clamped(batch))
                and tokens >= self.min_steps * self._clamped(batch) * seq_len
            ):
                allowed.append(self.candidate(width, budget, seq_len))
        return allowed

    def _tokens(self, shape: ModelShape, budget: float, seq_len: int) -> float:
        positive("seq_len", seq_len)
        return positive("budget", budget) / shape.flops_per_token(seq_len)

    def _batch(self, tokens: float, seq_len: int) -> int:
        batch = 1 << (math.ceil(tokens / (self.target_steps * seq_len)) - 1).bit_length()
        while batch > self.min_batch and self._saturated(self.optimizer(batch, tokens)):
            batch //= 2
        return batch

    def _saturated(self, settings: OptimizerSettings) -> bool:
        """A setting at its cap no longer follows the batch, so the tuning would not carry over."""
        return (
            settings.learning_rate >= self.max_learning_rate
            or settings.adam_lr >= self.max_adam_lr
            or settings.beta2 <= self.min_beta2
        )

    def _clamped(self, batch: int) -> int:
        return min(max(batch, self.min_batch), self.max_batch)

    def _check_whole_heads(self, name: str, width: int) -> None:
        if width <= 0 or width % self.head_dim:
            raise ScalingError(f"{name}: {width} is not a positive multiple of head_dim ({self.head_dim}).")


def _checked(name: str, value: object, whole: bool) -> float:
    """In the field's own type, so that recipes written with 55 and with 55.0 hash alike."""
    if isinstance(value, bool) or not isinstance(value, int | float) or (whole and value % 1):
        raise ScalingError(f"{name} must be a {'whole ' if whole else ''}number, not {value!r}.")
    if not (name in _MAY_BE_ZERO and value == 0):
        positive(name, value)
    return int(value) if whole else float(value)
