"""Forecasts with intervals, weighed by backtest."""
