"""What becomes of stale steps: they are served, refused, accepted or built again."""

from collections.abc import Callable
from typing import Literal

from marin_steps._display.warnings import STALE_REMEDY, by_cause
from marin_steps._errors import StepError
from marin_steps._planning.graph import Graph
from marin_steps._planning.node import Node
from marin_steps._planning.staleness import accepted, reordered, with_added_files_noted
from marin_steps._planning.upkeep import rewrite
from marin_steps._store.lease import Leases
from marin_steps._summary import Entry

OnStale = Literal["warn", "error", "rebuild", "accept", "serve"]


class Settler:
    def __init__(self, on_stale: OnStale, lease_seconds: float, warn: Callable[[str], None]) -> None:
        self._on_stale, self._lease_seconds, self._warn = on_stale, lease_seconds, warn
        self._reported: set[Entry] = set()

    def settle(self, graph: Graph, is_final: bool = False) -> None:
        """Before a run builds anything, and with `is_final` after it."""
        if self._on_stale == "accept":
            if entries := self.accept(graph, set(graph)):
                self._warn(by_cause("These stale steps are accepted as they were built:", entries))
            return
        if self._on_stale == "rebuild":
            if not is_final:
                return
            self._leave_added_files(graph)
        entries = [node.entry("stale", stale.reasons) for node, stale in graph.stale().items()]
        if entries and self._on_stale == "error":
            raise StepError(f"{by_cause('These steps are stale:', entries)}\n{STALE_REMEDY}")
        if self._on_stale != "serve" and (news := [entry for entry in entries if entry not in self._reported]):
            self._reported.update(news)
            heading = "Warning: these steps are stale, and are served as they were built:"
            self._warn(f"{by_cause(heading, news)}\n{STALE_REMEDY}")

    def accept(self, graph: Graph, chosen: set[Node]) -> list[Entry]:
        entries = []
        stale = graph.stale()
        with Leases(graph.store, self._lease_seconds) as leases:
            for node in filter(chosen.__contains__, graph):
                found = stale.get(node)
                reasons = [*found.own, *found.behind_deleted, *found.added] if found else []
                if node.must_build or not (reasons := reasons + reordered(node)):
                    continue
                if not leases.acquire(node.key) or graph.store.read(node.key) != node.record:
                    raise StepError(f"{node.step} cannot be accepted while another runner builds it.")
                graph.store.replace(accepted(node, reasons))
                node.inspect()
                entries.append(node.entry("stale", reasons))
                leases.release(node.key)
        return entries

    def _leave_added_files(self, graph: Graph) -> None:
        with Leases(graph.store, self._lease_seconds) as leases:
            for node, stale in graph.stale().items():
                if stale.added:
                    self._warn(f"{'; '.join(stale.added)}. {node.step} did not write that, and leaves it alone.")
                    rewrite(node, with_added_files_noted(node), leases)
                    node.difference.added.clear()


def to_rebuild(graph: Graph) -> set[tuple[Node, tuple[str, ...]]]:
    """With the reasons. Where the cause lies behind deleted inputs, building those shows whether it matters."""
    found = set()
    for node, stale in graph.stale().items():
        if stale.own:
            found.add((node, tuple(stale.own)))
        elif reasons := (*stale.behind_deleted, *stale.inherited):
            found |= {(each, reasons) for each in node.inputs_read() if each.record is None}
    return found
