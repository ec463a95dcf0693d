"""What a run shows on standard error: bars on a terminal, and plain lines anywhere else."""

import contextlib
import math
import sys
import threading
import time
from typing import TYPE_CHECKING

from marin_steps._planning.explain import NEVER_BUILT
from marin_steps._planning.graph import Node
from marin_steps._report import Report
from marin_steps._secrets import without_secrets
from marin_steps._store.lease import every

if TYPE_CHECKING:
    from rich.progress import TaskID

_QUIET_SECONDS = 30
_NOTE_LETTERS = 80


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = int(seconds // 60)
    return f"{minutes} min {int(seconds % 60)} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _title(node: Node) -> str:
    return node.step.label or str(node.step)


def _one_line(note: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in note[:_NOTE_LETTERS]).split())


def _why(node: Node) -> str:
    reasons = [reason for reason in node.reasons if reason != NEVER_BUILT]
    return "; ".join(reasons if len(reasons) <= 2 else [*reasons[:2], "and more, in its log"])


class Silent(contextlib.ExitStack):
    """Shows warnings only. The other displays build on its accounts."""

    def __init__(self, nodes: list[Node], said: set[str]) -> None:
        super().__init__()
        self._stream = sys.stderr
        # A finished step below one that is built counts only once it has turned stale.
        self._expected = {node for node in nodes if not node.only_if_stale}
        self._count, self._settled = sum(not node.step.quiet for node in self._expected), 0
        self._total_cost, self._done_cost = sum(node.step.cost for node in self._expected), 0.0
        self._running: dict[Node, Report] = {}
        self._started: dict[Node, float] = {}
        self._said, self._saying = said, threading.Lock()
        self._began = time.monotonic()

    def warn(self, text: str) -> None:
        with contextlib.suppress(OSError):  # A full disk or a closed pipe is no reason to stop the steps.
            print(without_secrets(text), file=self._stream, flush=True)

    def note(self, text: str) -> None:
        """Says something that is not a warning."""

    def started(self, node: Node) -> None:
        if node not in self._expected:
            self._expected.add(node)
            self._count += not node.step.quiet
            self._total_cost += node.step.cost
        self._started[node] = time.monotonic()
        self._running[node] = Report()

    def advanced(self, node: Node, report: Report) -> None:
        if node in self._running:
            self._running[node] = report
        for text in report.said:
            with self._saying:
                if text not in self._said:
                    self._said.add(text)
                    self.warn(f"{_title(node)}: {text}")

    def stopped(self, node: Node) -> None:
        self._running.pop(node, None)

    def settled(self, node: Node, verdict: str, was_run: bool, has_failed: bool = False) -> None:
        if node not in self._expected:
            return
        self._settled += not node.step.quiet
        if was_run:
            self._done_cost += node.step.cost
        else:
            self._total_cost -= node.step.cost
        if has_failed or self._is_shown(node):
            self.note(f"{self._tally()} {_title(node)} {verdict}")

    def _is_shown(self, node: Node) -> bool:
        return not node.step.quiet or time.monotonic() - self._started.get(node, math.inf) >= _QUIET_SECONDS

    def _shown_running(self) -> dict[Node, Report]:
        return {node: report for node, report in self._running.copy().items() if self._is_shown(node)}

    def _share_done(self) -> float:
        running = sum(node.step.cost * report.fraction for node, report in self._running.copy().items())
        return (self._done_cost + running) / self._total_cost if self._total_cost > 0 else 0.0

    def _tally(self) -> str:
        share, elapsed = self._share_done(), time.monotonic() - self._began
        can_tell = 0.001 < share < 1 and elapsed > 2 and self._settled < self._count
        seconds_left = elapsed * (1 - share) / share if can_tell else 0.0
        left = f", about {duration(seconds_left)} left" if seconds_left >= 1 else ""
        return f"[{self._settled}/{self._count}{left}]"


class Lines(Silent):
    def __enter__(self) -> "Lines":
        self.enter_context(every(_QUIET_SECONDS, self._remind))
        return self

    def note(self, text: str) -> None:
        self.warn(text)

    def started(self, node: Node) -> None:
        super().started(node)
        if not node.step.quiet:
            self.note(f"{self._tally()} {_title(node)} started: {_why(node)}".removesuffix(": "))

    def _remind(self) -> None:
        running = [
            f"{_title(node)} {report.fraction:.0%}" + (f" ({_one_line(report.note)})" if report.note else "")
            for node, report in self._shown_running().items()
        ]
        if running:
            self.note(f"{self._tally()} running {', '.join(running)}")


class Bars(Silent):
    def __enter__(self) -> "Bars":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        title, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
        columns = title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), note
        console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
        self._bars = Progress(
            *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._overall = self._bars.add_task(self._tally(), total=1, note="", visible=False)
        self._tasks: dict[Node, TaskID] = {}
        self.enter_context(self._bars)
        self.enter_context(every(0.25, self._draw))
        return self

    def warn(self, text: str) -> None:
        self._bars.console.print(without_secrets(text), style="yellow", soft_wrap=True)

    def note(self, text: str) -> None:
        self._bars.console.print(without_secrets(text), soft_wrap=True)

    def started(self, node: Node) -> None:
        super().started(node)
        if _why(node) and not node.step.quiet:
            self.note(f"{_title(node)}: {_why(node)}")

    def _draw(self) -> None:
        # Rows come and go here only, so that a thousand quick steps do not mean a thousand repaints.
        running = self._shown_running()
        for node in self._tasks.keys() - running.keys():
            self._bars.remove_task(self._tasks.pop(node))
        for node, (fraction, note, *_) in running.items():
            if node not in self._tasks:
                self._tasks[node] = self._bars.add_task(f"  {_title(node)}", total=None, note="")
            self._bars.update(
                self._tasks[node], completed=fraction, total=1 if fraction else None, note=_one_line(note)
            )
        self._bars.update(
            self._overall, description=self._tally(), completed=self._share_done(), visible=self._count > 0
        )
        self._bars.refresh()


def display(nodes: list[Node], is_wanted: bool, said: set[str] | None = None) -> Silent:
    """What steps say is added to `said`, and not shown if it is there already."""
    kind = Silent if not is_wanted or not nodes else Bars if sys.stderr.isatty() else Lines
    return kind(nodes, set() if said is None else said)
