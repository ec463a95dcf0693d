"""Experiments that compose the packages directly."""
