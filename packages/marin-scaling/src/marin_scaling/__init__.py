"""Scaling laws and loss forecasts with checked intervals, from any table of runs."""
