"""Parametric laws of the loss, and how they are fitted."""
