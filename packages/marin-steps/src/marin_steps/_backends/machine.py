"""The hardware of this machine, found without loading a driver."""

import contextlib
import glob
import itertools
import os
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from marin_steps._backends import tpu
from marin_steps._resources import Resources


@dataclass(frozen=True)
class Machine:
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    tpu_chips: int
    allowed_cpus: int | None = None  # Not every Slurm cluster confines a job to the cores that it was given.

    @staticmethod
    def detect() -> "Machine":
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        allowed = os.environ.get("SLURM_CPUS_ON_NODE", "")
        gpus = visible_gpus(count_gpus(), os.environ)
        return Machine(tuple(sorted(cores)), gpus, len(tpu.chips()), int(allowed) if allowed.isdigit() else None)

    @property
    def capacity(self) -> Resources:
        return Resources(min(len(self.cores), self.allowed_cpus or len(self.cores)), len(self.gpus), self.tpu_chips)

    def lacks(self, wanted: Resources) -> str | None:
        if wanted.hosts > 1:
            return "this is one machine, and several hosts need the Ray or Slurm backend"
        there = self.capacity
        if wanted.cpus > there.cpus or wanted.gpus > there.gpus or wanted.tpu_chips > there.tpu_chips:
            return f"this {'allocation' if self.allowed_cpus else 'machine'} has only {there}"
        return None


def count_gpus(root: str = "") -> int:
    if count := len(glob.glob(f"{root}/dev/nvidia[0-9]*")):
        return count
    # WSL2 has one device file for all graphics cards, of any maker.
    tool = os.path.exists(f"{root}/dev/dxg") and (
        shutil.which("nvidia-smi", path=f"{root}/usr/lib/wsl/lib") or shutil.which("nvidia-smi")
    )
    if not tool:
        return 0
    listing = subprocess.run([tool, "--list-gpus"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def visible_gpus(count: int, env: Mapping[str, str]) -> tuple[str, ...]:
    """CUDA reads the list up to its first word that is no device, such as -1 or Slurm's NoDevFiles."""
    if not count or "CUDA_VISIBLE_DEVICES" not in env:
        return tuple(map(str, range(count)))
    names = (name.strip() for name in env["CUDA_VISIBLE_DEVICES"].split(","))
    return tuple(itertools.takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))


def claim_cores(cores: tuple[int, ...], count: int, claims: contextlib.ExitStack) -> list[int]:
    """The cores that the fewest workers use, counting those of every runner and user on this machine.

    A claim is a name among Linux's abstract sockets, which needs no shared folder and goes with its process.
    """
    chosen: list[int] = []
    for sharers, core in itertools.product(range(64), cores):
        if core not in chosen:
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0marin-steps/core{core}/{sharers}")
            except OSError:
                claim.close()
                continue
            claims.enter_context(claim)
            chosen.append(core)
            if len(chosen) == count:
                return chosen
    return list(cores[:count])


def address_toward(peer: str) -> str:
    """This machine's address on the way to another. Its own name would not do, as that often stands for loopback."""
    family, kind, _, _, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # That sends nothing.
        return str(probe.getsockname()[0])


def free_address(host: str) -> str:
    """HOST:PORT with a port that nothing on this machine listens at."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"
