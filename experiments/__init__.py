"""Scaling experiments composed from the five packages."""
