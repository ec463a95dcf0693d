"""Scaling laws and loss forecasts with checked intervals, from any table of runs."""

from marin_scaling._budget import Budget, next_candidate
from marin_scaling._candidate import CandidateConfig, ModelShape, OptimizerSettings, ScalingHeuristic
from marin_scaling._compare import Comparison, compare_labels
from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._forecast import Forecast, forecast_loss
from marin_scaling._isoflop import ScalingFit, ScalingLaws, fit_scaling_laws, predict_optimal_config
from marin_scaling._reader import read_runs
from marin_scaling._recipe import CompletedAdamH
from marin_scaling._records import IsoFlopRecord
from marin_scaling._surface import LossSurface, fit_loss_surface
from marin_scaling._tpu import choose_tpu_slice

__all__ = [
    "Budget",
    "CandidateConfig",
    "Comparison",
    "CompletedAdamH",
    "Forecast",
    "IsoFlopRecord",
    "LossSurface",
    "ModelShape",
    "OptimizerSettings",
    "ScalingError",
    "ScalingFit",
    "ScalingHeuristic",
    "ScalingLaws",
    "ScalingWarning",
    "choose_tpu_slice",
    "compare_labels",
    "fit_loss_surface",
    "fit_scaling_laws",
    "forecast_loss",
    "next_candidate",
    "predict_optimal_config",
    "read_runs",
]
