"""Exact, reproducible data mixtures for language-model training."""

from marin_data._build.learn import LearnTokenizerConfig, LearntTokenizer, learn_tokenizer
from marin_data._build.store_rows import store_rows
from marin_data._build.tokenize import TokenizeConfig, tokenize
from marin_data._cache.finished import TokenizedCache
from marin_data._clean.config import CleanConfig, Cleaned
from marin_data._clean.run import clean
from marin_data._errors import DataError, NoEosError
from marin_data._hub.fetch import HubDataset, HubDatasetConfig, check_dataset, fetch_dataset
from marin_data._leaks.search import LeakExample, LeakReport, Leaks, ScoredSource, find_leaks
from marin_data._mixture.config import DatasetComponent, LmDataConfig, lm_mixture_data_config, mixture
from marin_data._mixture.data import MixtureData
from marin_data._mixture.pytorch import TorchDataset, transformers_inputs
from marin_data._mixture.rows import Batch
from marin_data._mixture.validation import ValidationSet, validation_set
from marin_data._order.shuffle import DEFAULT_LM_DATA_SHUFFLE, BlockShuffleConfig
from marin_data._text.formats import Record, read_records
from marin_data._text.source import TextFiles, TextSource, check_text
from marin_data._tokenizer.files import vocabulary_size
from marin_data._tokenizer.text_encoder import TextEncoder

__all__ = [
    "DEFAULT_LM_DATA_SHUFFLE",
    "Batch",
    "BlockShuffleConfig",
    "CleanConfig",
    "Cleaned",
    "DataError",
    "DatasetComponent",
    "HubDataset",
    "HubDatasetConfig",
    "LeakExample",
    "LeakReport",
    "Leaks",
    "LearnTokenizerConfig",
    "LearntTokenizer",
    "LmDataConfig",
    "MixtureData",
    "NoEosError",
    "Record",
    "ScoredSource",
    "TextEncoder",
    "TextFiles",
    "TextSource",
    "TokenizeConfig",
    "TokenizedCache",
    "TorchDataset",
    "ValidationSet",
    "check_dataset",
    "check_text",
    "clean",
    "fetch_dataset",
    "find_leaks",
    "learn_tokenizer",
    "lm_mixture_data_config",
    "mixture",
    "read_records",
    "store_rows",
    "tokenize",
    "transformers_inputs",
    "validation_set",
    "vocabulary_size",
]
