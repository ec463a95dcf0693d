"""Exact, reproducible data mixtures for language-model training."""
