"""The files of a cache, and reading a finished one."""

# Pipelines store a `TokenizedCache` as a step's result, and their older records give this module as its home.
from marin_data._cache.finished import TokenizedCache

__all__ = ["TokenizedCache"]
