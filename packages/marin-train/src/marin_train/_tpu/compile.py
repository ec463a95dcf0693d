"""Compiles the training step for a TPU slice that is not here, with the real compiler."""

import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle  # type: ignore[import-untyped, unused-ignore]
import jax

from marin_train._errors import TrainError
from marin_train._parallel.tpu import TpuSlice
from marin_train._storage import missing_extra
from marin_train._training.config import TrainConfig
from marin_train._training.step import abstract_step

# libtpu would otherwise query a cloud metadata address, take the machine's TPUs and write logs under /tmp.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# The compiler refuses a program that is too large, and gives its size only in the message.
_TOO_LARGE = re.compile(r"HBM, the total memory required[^(]*\(([\d.]+)([GT])\)|Used ([\d.]+)([GT]) of \S+ hbm")


@dataclass(frozen=True)
class CompileReport:
    peak_bytes: int
    """The most HBM that one chip uses during a step, weights and optimizer state included."""
    capacity_bytes: int
    """The HBM that a program may use on one chip."""
    fits: bool
    chips: int
    execution: dict[str, str | int]
    """The mesh, microbatch size and rematerialisation, as in `TrainResult.execution`."""


def compile_for_tpu(config: TrainConfig, seq_len: int, slice_name: str) -> CompileReport:
    """Compiles the step that `train` would run on a slice such as "v4-128". It needs no TPU and no network.

    The work is done in another process, since its settings would keep this one off its accelerators for good.
    """
    tpu = TpuSlice.named(slice_name)
    if importlib.util.find_spec("libtpu") is None:
        raise missing_extra("Compiling for a TPU", "tpu")
    with TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer")
        process = subprocess.run(
            [sys.executable, "-c", f"import {__name__} as module; module._serve()"],
            input=cloudpickle.dumps((config, seq_len, tpu, answer)),
            env=os.environ | _OFFLINE | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
        )
        if process.returncode:
            output = process.stderr.decode(errors="replace")[-2000:]
            raise TrainError(f"Compiling for {slice_name} failed with exit status {process.returncode}:\n{output}")
        outcome: CompileReport | TrainError = cloudpickle.loads(answer.read_bytes())
    if isinstance(outcome, TrainError):
        raise outcome
    return outcome


def _serve() -> None:
    config, seq_len, tpu, answer = cloudpickle.load(sys.stdin.buffer)
    try:
        answer.write_bytes(cloudpickle.dumps(_compile(config, seq_len, tpu)))
    except TrainError as error:
        answer.write_bytes(cloudpickle.dumps(error))


def _compile(config: TrainConfig, seq_len: int, tpu: TpuSlice) -> CompileReport:
    step, arguments, plan = abstract_step(config, seq_len, tpu.devices(), tpu.capacity_bytes)
    try:
        peak, fits = step.lower(*arguments).compile().memory_analysis().peak_memory_in_bytes, True
    except jax.errors.JaxRuntimeError as error:
        if (match := _TOO_LARGE.search(str(error))) is None:
            raise TrainError(f"The TPU compiler refused the step: {str(error)[:2000]}") from None
        size, unit = filter(None, match.groups())
        peak, fits = int(float(size) * {"G": 2**30, "T": 2**40}[unit]), False
    return CompileReport(peak, tpu.capacity_bytes, fits, plan.mesh.size, plan.summary())
