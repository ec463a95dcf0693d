"""Budgets, their optima, and the law through them."""
