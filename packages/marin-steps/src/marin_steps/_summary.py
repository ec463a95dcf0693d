"""What a plan and a run report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Entry:
    """One step, its state before anything runs, and why."""

    name: str
    version: str
    fingerprint: str
    state: Literal["cached", "stale", "build"]
    reasons: tuple[str, ...] = ()

    def __str__(self) -> str:
        heading = f"{self.name}@{self.version} ({self.fingerprint[:12]})"
        return "\n    ".join([heading, *self.reasons])


@dataclass(frozen=True)
class Failure:
    name: str
    version: str
    fingerprint: str
    message: str
    log: str | None

    def __str__(self) -> str:
        lines = [f"{self.name}@{self.version}: {self.message}", *([f"log: {self.log}"] if self.log else [])]
        return "\n".join(lines).replace("\n", "\n    ")


@dataclass(frozen=True)
class Summary:
    """`cached` holds every step that the store served, so it includes the `stale` ones."""

    built: tuple[Entry, ...] = ()
    cached: tuple[Entry, ...] = ()
    stale: tuple[Entry, ...] = ()
    failed: tuple[Failure, ...] = ()
    blocked: tuple[Entry, ...] = ()

    def __str__(self) -> str:
        counts = f"{len(self.built)} built, {len(self.cached)} cached"
        if self.stale:
            counts += f" ({len(self.stale)} stale)"
        if self.failed:
            counts += f", {len(self.failed)} failed"
        if self.blocked:
            counts += f", {len(self.blocked)} not run because an input failed"
        return "\n  ".join([counts, *map(str, self.failed)])
