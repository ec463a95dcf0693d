"""Three recipes, from a laptop to a pod, and the settings that choose and change one."""

import dataclasses
import math
from typing import Annotated, Any, Literal

from marin_scaling import CompletedAdamH, ScalingError, ScalingFit
from pydantic import Field

from experiments.errors import LadderError, suggestion
from experiments.runs.parts import PartKey
from experiments.runs.recipe import Recipe, config_of
from experiments.runs.run import Run
from experiments.runs.saved_model import SavedModel
from experiments.runs.train_settings import Numerics
from experiments.tables import Positive, Table, Whole

# Tuned on the default ladder's sweep runs. docs/ladders.md says how.
LAPTOP = Recipe(
    CompletedAdamH(
        head_dim=8,
        widths=(8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512),
        depth_base=24,
        depth_slope=0,
        max_tokens_per_param=5000,
        min_steps=20,
        min_batch=8,
        max_batch=256,
        clamp_batch=True,
        reference_batch=8,
        reference_tokens=1e6,
        learning_rate=0.011,
        adam_lr=0.035,
        epsilon=1e-8,
        beta2=0.99,
        max_learning_rate=0.03,
        max_adam_lr=0.08,
        decay=0.4,
    ),
    seq_len=64,
    # With Delphi's theta, a head of 8 has one plane that turns within a row, and losses vary more with the seed.
    numerics=Numerics(compute_dtype="float32", rope_theta=300.0),
    expected=ScalingFit(alpha=0.45, A=7.2),
)

# Interpolated, not tuned: Delphi's formulas and law, carried down to narrower models and shorter rows.
ONE_GPU = Recipe(
    CompletedAdamH(
        head_dim=64,
        widths=(64, 128, 192, 256, 320, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048),
        min_layers=2,
        max_tokens_per_param=1000,
        min_steps=200,
        min_batch=16,
        clamp_batch=True,
        # Delphi's reference batch, counted in rows a quarter as long.
        reference_batch=256,
    ),
    seq_len=1024,
    numerics=Numerics(),
    expected=ScalingFit(alpha=0.5684, A=0.04758),
)

# Tuned by the Marin project.
DELPHI = Recipe(CompletedAdamH(), 4096, Numerics(), expected=ScalingFit(alpha=0.5684, A=0.04758))

RECIPES = {"laptop": LAPTOP, "gpu": ONE_GPU, "delphi": DELPHI}
_WIDTH_RANGE = {"min_width", "max_width", "width_step", "coarse_width_step", "coarse_above"}
_SHAPE = {"head_dim", "mlp_ratio", "depth_base", "depth_slope", "min_layers", "max_layers", "widths", *_WIDTH_RANGE}

# The parameters, `learning_rate` and `adam_lr` of a small base and a large one. docs/continuing.md has their source.
_SMALL_BASE, _LARGE_BASE = (1e5, 0.01, 0.003), (1e8, 2.3e-4, 2.3e-5)
_REFERENCE_STEP = 4096
_SHORTEST_ROW_OF_A_BASE = 256


class RecipeChoice(Table):
    name: Literal["laptop", "gpu", "delphi"] = "laptop"
    seq_len: Annotated[Whole, Field(ge=2)] | None = None
    compute_dtype: Literal["float32", "bfloat16"] | None = None
    rope_theta: Positive | None = None
    overrides: dict[str, Any] = {}
    model: PartKey | None = None
    optimizer: PartKey | None = None
    schedule: PartKey | None = None

    def row_length(self, base: Run | SavedModel | None = None) -> int:
        """A run is continued in its own rows. Another base declares a context that may be far too long to train at."""
        usual = RECIPES[self.name].seq_len
        if self.seq_len or base is None:
            return self.seq_len or usual
        if isinstance(base, Run):
            return base.seq_len
        own = base.info.context_length or usual
        return own if base.is_run else min(own, max(usual, _SHORTEST_ROW_OF_A_BASE))

    def recipe(self, vocab_size: int) -> Recipe:
        """The named recipe with these changes, for a tokenizer of this size."""
        base = RECIPES[self.name]
        numerics = self.model_dump(include={"compute_dtype", "rope_theta"}, exclude_none=True)
        return Recipe(
            _overridden(base.heuristic, self.overrides, vocab_size),
            self.row_length(),
            dataclasses.replace(base.numerics, **numerics),
            base.expected,
            self.model,
            self.optimizer,
            self.schedule,
        )

    def from_base(self, base: Run | SavedModel) -> Recipe:
        """The named recipe's hardware and precision, with rates that suit trained weights."""
        for key in ["model"] if self.model else [f"overrides.{key}" for key in self.overrides if key in _SHAPE]:
            raise LadderError(f"{key}: `init` brings its own model, so remove this.")
        named, config, seq_len = RECIPES[self.name], config_of(base), self.row_length(base)
        heuristic = _overridden(_for_trained_weights(named, config, seq_len), self.overrides, config.vocab_size)
        numerics = Numerics(self.compute_dtype or named.numerics.compute_dtype)
        parts = None, self.optimizer, self.schedule
        return Recipe(heuristic, seq_len, numerics, named.expected, *parts, base=base, rope_theta=self.rope_theta)


def _for_trained_weights(named: Recipe, config: Any, seq_len: int) -> CompletedAdamH:
    """AdamH moves a matrix by a share of its norm, so one rate serves whatever scale the base's optimizer left."""
    (few, *fast), (many, *slow) = _SMALL_BASE, _LARGE_BASE
    size = min(1, max(0, math.log(config.parameter_count / few) / math.log(many / few)))
    learning_rate, adam_lr = (float(f"{a ** (1 - size) * b**size:.2g}") for a, b in zip(fast, slow, strict=True))
    width, own = config.outer_weights()["embedding"].shape[-1], named.heuristic
    return CompletedAdamH(
        widths=(width,),
        head_dim=width,
        max_tokens_per_param=1e9,
        param_limit=1e13,
        max_params=1e13,
        min_steps=2,
        min_batch=min(own.min_batch, math.ceil(own.min_batch * named.seq_len / seq_len)),
        max_batch=own.max_batch,
        clamp_batch=True,
        reference_batch=max(1, round(_REFERENCE_STEP / seq_len)),
        reference_tokens=1e6,
        learning_rate=learning_rate,
        adam_lr=adam_lr,
        max_learning_rate=0.03,
        max_adam_lr=0.08,
        epsilon=1e-8,
        max_beta2=0.99,
        decay=0.4,
    )


def _overridden(base: CompletedAdamH, overrides: dict[str, Any], vocab_size: int) -> CompletedAdamH:
    known = [field.name for field in dataclasses.fields(CompletedAdamH) if field.name != "vocab_size"]
    for key in overrides:
        if key not in known:
            hint = "Set it under [tokenizer]." if key == "vocab_size" else suggestion(key, known)
            raise LadderError(f"overrides.{key}: unknown key. {hint}")
    if not isinstance(overrides.get("widths", []), list):
        raise LadderError("overrides.widths: expected a list, as in [32, 64, 128].")
    for key in _WIDTH_RANGE & overrides.keys():
        if overrides.get("widths") or base.widths:
            raise LadderError(f"overrides.{key}: this recipe has a list of widths, so change `widths`.")
    try:
        heuristic = dataclasses.replace(base, vocab_size=vocab_size, **overrides)
    except ScalingError as error:
        raise LadderError(f"overrides: {error}") from error
    for key in "learning_rate", "adam_lr":
        if key in overrides and getattr(heuristic, key) > (cap := getattr(heuristic, f"max_{key}")):
            raise LadderError(f"overrides.{key}: no run would get more than {cap:g}. Raise `max_{key}` too.")
    return heuristic
