"""Kernels in C for x86 processors. They pass over memory less often than XLA's, and spare it most of its compiling."""
