"""What this machine's processor can do."""

from functools import cache
from pathlib import Path


@cache
def cpu_flags() -> frozenset[str]:
    """As Linux names them. Elsewhere there are none."""
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split() if info.exists() else ())
