"""What a run shows on standard error: bars on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING

from marin_steps._planning.graph import Node
from marin_steps._store.lease import every

if TYPE_CHECKING:
    from rich.progress import TaskID

_QUIET_SECONDS = 30


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = int(seconds // 60)
    return f"{minutes} min {int(seconds % 60)} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _why(node: Node) -> str:
    return "; ".join(node.reasons[:2]) + "; and more, in its log" * (len(node.reasons) > 2)


class Silent(contextlib.ExitStack):
    """Shows warnings only. The other displays build on its accounts."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self._stream = sys.stderr
        self._count, self._settled = len(nodes), 0
        self._total_cost, self._done_cost = sum(node.step.cost for node in nodes), 0.0
        self._fractions: dict[Node, float] = {}
        self._began = time.monotonic()

    def warn(self, text: str) -> None:
        print(text, file=self._stream, flush=True)

    def note(self, text: str) -> None:
        """Says something that is not a warning."""

    def started(self, node: Node) -> None:
        self._fractions[node] = 0.0

    def advanced(self, node: Node, fraction: float) -> None:
        if node in self._fractions:
            self._fractions[node] = fraction

    def stopped(self, node: Node) -> None:
        self._fractions.pop(node, None)

    def settled(self, node: Node, verdict: str, was_run: bool) -> None:
        self._settled += 1
        if was_run:
            self._done_cost += node.step.cost
        else:
            self._total_cost -= node.step.cost
        self.note(f"{self._tally()} {node.step} {verdict}")

    def _share_done(self) -> float:
        running = sum(node.step.cost * fraction for node, fraction in self._fractions.copy().items())
        return (self._done_cost + running) / self._total_cost if self._total_cost > 0 else 0.0

    def _tally(self) -> str:
        share, elapsed = self._share_done(), time.monotonic() - self._began
        can_tell = 0.001 < share < 1 and elapsed > 2 and self._settled < self._count
        left = f", about {duration(elapsed * (1 - share) / share)} left" if can_tell else ""
        return f"[{self._settled}/{self._count}{left}]"


class Lines(Silent):
    def __enter__(self) -> "Lines":
        self.enter_context(every(_QUIET_SECONDS, self._remind))
        return self

    def note(self, text: str) -> None:
        with contextlib.suppress(OSError):  # A full disk or a closed pipe is no reason to stop the steps.
            self.warn(text)

    def started(self, node: Node) -> None:
        super().started(node)
        self.note(f"{self._tally()} {node.step} started: {_why(node)}")

    def _remind(self) -> None:
        if running := [f"{node.step} {fraction:.0%}" for node, fraction in self._fractions.copy().items()]:
            self.note(f"{self._tally()} running {', '.join(running)}")


class Bars(Silent):
    def __enter__(self) -> "Bars":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
        self._bars = Progress(
            *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._overall = self._bars.add_task(self._tally(), total=1)
        self._tasks: dict[Node, TaskID] = {}
        self.enter_context(self._bars)
        self.enter_context(every(0.25, self._draw))
        return self

    def warn(self, text: str) -> None:
        self._bars.console.print(text, style="yellow", soft_wrap=True)

    def note(self, text: str) -> None:
        self._bars.console.print(text, soft_wrap=True)

    def started(self, node: Node) -> None:
        super().started(node)
        if node.reasons != ["never built"]:
            self.note(f"{node.step}: {_why(node)}")

    def _draw(self) -> None:
        # Rows come and go here only, so that a thousand quick steps do not mean a thousand repaints.
        running = self._fractions.copy()
        for node in self._tasks.keys() - running.keys():
            self._bars.remove_task(self._tasks.pop(node))
        for node, fraction in running.items():
            if node not in self._tasks:
                self._tasks[node] = self._bars.add_task(f"  {node.step}", total=None)
            self._bars.update(self._tasks[node], completed=fraction, total=1 if fraction else None)
        self._bars.update(self._overall, description=self._tally(), completed=self._share_done(), refresh=True)


def display(nodes: list[Node], is_wanted: bool) -> Silent:
    if not is_wanted or not nodes:
        return Silent(nodes)
    return Bars(nodes) if sys.stderr.isatty() else Lines(nodes)
