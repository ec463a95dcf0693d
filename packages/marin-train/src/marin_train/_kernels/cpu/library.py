"""Compiles a file of kernels with this machine's C compiler, once in a process, and lets XLA call them."""

import ctypes
import os
import shlex
import subprocess
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

from marin_train._kernels.cpu.processor import cpu_flags

LANES = 8

# One instruction set, and not the best of each machine, so that all machines round alike. See also matmul.c.
_FLAGS = ["-O2", "-mavx2", "-mfma", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-shared", "-fPIC"]
_REGISTERING = threading.Lock()  # XLA refuses a second function under one name.


def fits(width: int) -> bool:
    """Whether the kernels run here, on rows of this width."""
    return width > 0 and width % LANES == 0 and obstacle() is None


@cache
def obstacle() -> str | None:
    """Why these kernels cannot run here."""
    if not {"avx2", "fma"} <= cpu_flags():
        return "the C kernels need Linux and a processor with AVX2"
    try:
        _library("rows.c")
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0].rstrip(".")
        return (
            f"the C kernels did not build ({reason}). Install gcc or clang, or name one in CC, "
            "and let TMPDIR name a folder in which programs may be written and run"
        )
    return None


def kernel(source: str, name: str, *results: Any, **constants: int) -> Callable[..., Any]:
    """A function of arrays. `results` have the shapes and dtypes that it gives, and `constants` are compiled in."""
    with _REGISTERING:
        target = _register(source, name, *(f"-D{key}={value}" for key, value in constants.items()))
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    return jax.ffi.ffi_call(target, shapes, vmap_method="sequential")


@cache
def _register(source: str, name: str, *definitions: str) -> str:
    target = "".join([f"marin_train_{name}", *definitions])
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(_library(source, *definitions), name)))
    return target


@cache
def _library(source: str, *definitions: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernels.so")
        files = "-I", jax.ffi.include_dir(), Path(__file__).with_name(source), "-o", built
        subprocess.run([*compiler, *_FLAGS, *definitions, *files], check=True, capture_output=True, text=True)
        return ctypes.CDLL(os.fspath(built))
