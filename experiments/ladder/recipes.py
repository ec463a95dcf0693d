"""Three instances of one recipe class, from a laptop to a pod."""

import dataclasses
import math
from dataclasses import dataclass

from marin_scaling import CandidateConfig, CompletedAdamH, ScalingError, ScalingFit

from experiments.errors import LadderError, suggestion
from experiments.ladder.settings import Ladder
from experiments.ladder.training import Numerics
from experiments.references.completed_adamh import SEQ_LEN, completed_adamh_heuristic


@dataclass(frozen=True)
class Recipe:
    heuristic: CompletedAdamH
    seq_len: int
    numerics: Numerics
    expected: ScalingFit
    """Where the optimum is likely to lie. It centres the sweep, and no forecast uses it."""

    def candidates(self, budget: float) -> list[CandidateConfig]:
        return self.heuristic.candidates(budget, self.seq_len)

    def likeliest(self, budget: float, count: int | None) -> list[CandidateConfig]:
        """The `count` candidates nearest to the expected optimum, by rising width."""
        tokens = self.expected.optimal_tokens(budget)
        candidates = self.candidates(budget)
        nearest = sorted(candidates, key=lambda candidate: abs(math.log(candidate.tokens / tokens)))[:count]
        return [candidate for candidate in candidates if candidate in nearest]


# Tuned on the default ladder's sweep runs. docs/ladders.md says what was tried.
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
    dataclasses.replace(
        completed_adamh_heuristic,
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
DELPHI = Recipe(completed_adamh_heuristic, SEQ_LEN, Numerics(), expected=ScalingFit(alpha=0.5684, A=0.04758))

RECIPES = {"laptop": LAPTOP, "gpu": ONE_GPU, "delphi": DELPHI}
_WIDTH_RANGE = {"min_width", "max_width", "width_step", "coarse_width_step", "coarse_above"}


def recipe_of(ladder: Ladder, vocab_size: int) -> Recipe:
    """The recipe that a ladder names, with its overrides, for its tokenizer."""
    choice, expected = ladder.recipe, ladder.sweep.expected
    base = RECIPES[choice.name]
    known = [field.name for field in dataclasses.fields(CompletedAdamH) if field.name != "vocab_size"]
    for key in choice.overrides:
        if key not in known:
            hint = "Set it under [tokenizer]." if key == "vocab_size" else suggestion(key, known)
            raise LadderError(f"recipe.overrides.{key}: unknown key. {hint}")
    if not isinstance(choice.overrides.get("widths", []), list):
        raise LadderError("recipe.overrides.widths: expected a list, as in [32, 64, 128].")
    for key in _WIDTH_RANGE & choice.overrides.keys():
        if choice.overrides.get("widths") or base.heuristic.widths:
            raise LadderError(f"recipe.overrides.{key}: this recipe has a list of widths, so change `widths`.")
    try:
        heuristic = dataclasses.replace(base.heuristic, vocab_size=vocab_size, **choice.overrides)
    except ScalingError as error:
        raise LadderError(f"recipe.overrides: {error}") from error
    for key in "learning_rate", "adam_lr":
        if key in choice.overrides and getattr(heuristic, key) > (cap := getattr(heuristic, f"max_{key}")):
            raise LadderError(f"recipe.overrides.{key}: no run would get more than {cap:g}. Raise `max_{key}` too.")
    return Recipe(
        heuristic,
        choice.seq_len or base.seq_len,
        dataclasses.replace(
            base.numerics, **choice.model_dump(include={"compute_dtype", "rope_theta"}, exclude_none=True)
        ),
        ScalingFit(expected.alpha, expected.A) if expected else base.expected,
    )
