"""What this machine's processor can do."""

import os
from functools import cache
from pathlib import Path


@cache
def cpu_flags() -> frozenset[str]:
    """As Linux names them. Elsewhere there are none."""
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split() if info.exists() else ())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
