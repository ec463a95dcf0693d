"""Kernels in C for x86 processors. Each does in one pass over memory what XLA does in several."""
