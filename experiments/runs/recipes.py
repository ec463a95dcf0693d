"""Three recipes, from a laptop to a pod, and the settings that choose and change one."""

import dataclasses
from typing import Annotated, Any, Literal

from marin_scaling import CompletedAdamH, ScalingError, ScalingFit
from pydantic import Field

from experiments.errors import LadderError, suggestion
from experiments.runs.parts import PartKey
from experiments.runs.recipe import Recipe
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


class RecipeChoice(Table):
    name: Literal["laptop", "gpu", "delphi"] = "laptop"
    seq_len: Annotated[Whole, Field(ge=2)] | None = None
    compute_dtype: Literal["float32", "bfloat16"] | None = None
    rope_theta: Positive | None = None
    overrides: dict[str, Any] = {}
    model: PartKey | None = None
    optimizer: PartKey | None = None
    schedule: PartKey | None = None

    @property
    def row_length(self) -> int:
        return self.seq_len or RECIPES[self.name].seq_len

    def recipe(self, vocab_size: int) -> Recipe:
        """The named recipe with these changes, for a tokenizer of this size."""
        base = RECIPES[self.name]
        numerics = self.model_dump(include={"compute_dtype", "rope_theta"}, exclude_none=True)
        return Recipe(
            _overridden(base.heuristic, self.overrides, vocab_size),
            self.row_length,
            dataclasses.replace(base.numerics, **numerics),
            base.expected,
            self.model,
            self.optimizer,
            self.schedule,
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
