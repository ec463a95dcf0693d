"""Runs before JAX is imported: eight simulated devices, and nothing that reaches beyond this machine."""

import os
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX_PLATFORMS=cuda,cpu runs the tests on a GPU.
os.environ |= {
    "JAX_NUM_CPU_DEVICES": "8",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}

# Compiling is most of what the tests cost. `train` sets these two options itself, so it is tested as users run it.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1")

# Many tests compile the same program, in this process and in those that it starts.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _compilations = tempfile.TemporaryDirectory()
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": _compilations.name, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("repeatable")
