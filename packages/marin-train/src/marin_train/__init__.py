"""A small, fast JAX trainer for Qwen3 and Llama decoders."""

from marin_train.checkpoint import CheckpointConfig, load_model
from marin_train.config import MeshConfig, TrainConfig
from marin_train.data import TrainingData, ValidationSource
from marin_train.errors import Diverged, Preempted, TrainError
from marin_train.evaluation import Evaluation, evaluate
from marin_train.hardware import initialize_distributed
from marin_train.hf import load_hf, save_hf
from marin_train.initialization import init_model
from marin_train.model import Transformer
from marin_train.model_config import ModelConfig
from marin_train.optimizers import AdamH, AdamW
from marin_train.rope import Llama3Scaling, Rope
from marin_train.sampling import generate
from marin_train.schedules import Cosine, WarmupStableDecay
from marin_train.tpu_compile import CompileReport, compile_for_tpu
from marin_train.training import TrainResult, train
from marin_train.vocabulary import grow_vocabulary

__all__ = [
    "AdamH",
    "AdamW",
    "CheckpointConfig",
    "CompileReport",
    "Cosine",
    "Diverged",
    "Evaluation",
    "Llama3Scaling",
    "MeshConfig",
    "ModelConfig",
    "Preempted",
    "Rope",
    "TrainConfig",
    "TrainError",
    "TrainResult",
    "TrainingData",
    "Transformer",
    "ValidationSource",
    "WarmupStableDecay",
    "compile_for_tpu",
    "evaluate",
    "generate",
    "grow_vocabulary",
    "init_model",
    "initialize_distributed",
    "load_hf",
    "load_model",
    "save_hf",
    "train",
]
