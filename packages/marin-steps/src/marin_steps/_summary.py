"""What a plan and a run report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Entry:
    """One step, its state before anything runs, and why. `reasons` is for people, and the rest for programs."""

    name: str
    version: str
    fingerprint: str
    state: Literal["cached", "stale", "build"]
    reasons: tuple[str, ...] = ()
    changed_modules: tuple[str, ...] = ()  # Those in which the step's code has changed.
    has_other_reasons: bool = False  # It would have a reason even if that code had not changed.
    key: str = ""  # Under which it is stored.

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
