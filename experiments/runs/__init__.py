"""The kit under every study: a run as a value, and a lab that trains, scores and exports it. See docs/runs.md."""

from experiments.runs.corpus import Corpus
from experiments.runs.hardware import Hardware
from experiments.runs.lab import Lab
from experiments.runs.mixture import Mixture
from experiments.runs.parts import Part
from experiments.runs.recipe import Multiples, Recipe
from experiments.runs.recipes import RECIPES
from experiments.runs.results import RunResult, Scores
from experiments.runs.rounds import Round, Rounds, together
from experiments.runs.run import Run
from experiments.runs.scoring import Scoring
from experiments.runs.sources import Source, Tokenizer
from experiments.runs.steps import training_step
from experiments.runs.train_settings import Numerics
from experiments.runs.trial import Measured, Trial
from experiments.runs.variant import Variant
from experiments.runs.watching import Tracking

__all__ = [
    "RECIPES",
    "Corpus",
    "Hardware",
    "Lab",
    "Measured",
    "Mixture",
    "Multiples",
    "Numerics",
    "Part",
    "Recipe",
    "Round",
    "Rounds",
    "Run",
    "RunResult",
    "Scores",
    "Scoring",
    "Source",
    "Tokenizer",
    "Tracking",
    "Trial",
    "Variant",
    "together",
    "training_step",
]
