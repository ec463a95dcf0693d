"""The hardware of this machine, found without loading a driver."""

import glob
import os
from dataclasses import dataclass

from marin_steps._resources import Resources


@dataclass(frozen=True)
class Machine:
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    tpu_chips: int

    @staticmethod
    def detect() -> "Machine":
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        gpus = [str(index) for index in range(len(glob.glob("/dev/nvidia[0-9]*")))]
        if gpus and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            gpus = [name for name in visible.split(",") if name not in ("", "-1")]
        chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
        return Machine(tuple(sorted(cores)), tuple(gpus), len(chips))

    def lacks(self, wanted: Resources) -> str | None:
        if wanted.hosts > 1:
            return "this is one machine, and several hosts need the Ray backend"
        if wanted.cpus > len(self.cores) or wanted.gpus > len(self.gpus) or wanted.tpu_chips > self.tpu_chips:
            return f"this machine has only {Resources(len(self.cores), len(self.gpus), self.tpu_chips)}"
        return None
