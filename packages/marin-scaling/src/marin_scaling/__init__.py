"""Scaling laws and loss forecasts with checked intervals, from any table of runs."""

from marin_scaling._candidate import CandidateConfig, ModelShape, OptimizerSettings, ScalingHeuristic
from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._recipe import CompletedAdamH
from marin_scaling._records import IsoFlopRecord
from marin_scaling._tpu import choose_tpu_slice

__all__ = [
    "CandidateConfig",
    "CompletedAdamH",
    "IsoFlopRecord",
    "ModelShape",
    "OptimizerSettings",
    "ScalingError",
    "ScalingHeuristic",
    "ScalingWarning",
    "choose_tpu_slice",
]
