"""Finds the scored text that also stands in the training text."""
