"""Exact, reproducible data mixtures for language-model training."""

from marin_data._cache import TokenizedCache
from marin_data._data import MixtureData
from marin_data._errors import DataError
from marin_data._mixture import DatasetComponent, LmDataConfig, lm_mixture_data_config, mixture
from marin_data._rows import Batch
from marin_data._shuffle import DEFAULT_LM_DATA_SHUFFLE, BlockShuffleConfig
from marin_data._store_rows import store_rows
from marin_data._tokenize import TokenizeConfig, tokenize
from marin_data._tokenizer import vocabulary_size

__all__ = [
    "DEFAULT_LM_DATA_SHUFFLE",
    "Batch",
    "BlockShuffleConfig",
    "DataError",
    "DatasetComponent",
    "LmDataConfig",
    "MixtureData",
    "TokenizeConfig",
    "TokenizedCache",
    "lm_mixture_data_config",
    "mixture",
    "store_rows",
    "tokenize",
    "vocabulary_size",
]
