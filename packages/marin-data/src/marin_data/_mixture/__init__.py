"""Caches, weights and an order, read as rows."""
