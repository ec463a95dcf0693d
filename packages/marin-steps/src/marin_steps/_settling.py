"""What becomes of stale steps: they are refused, built again, accepted or served."""

from collections.abc import Callable

from marin_steps._display.warnings import STALE_REMEDY, by_cause
from marin_steps._errors import StaleError, StepError
from marin_steps._planning.graph import Graph
from marin_steps._planning.node import Node
from marin_steps._planning.staleness import OnStale, accepted, is_rebuilt_when_stale, reordered, with_added_files_noted
from marin_steps._planning.upkeep import rewrite
from marin_steps._store.lease import Leases
from marin_steps._summary import Entry


class Settler:
    def __init__(self, on_stale: OnStale, lease_seconds: float, warn: Callable[[str], None]) -> None:
        self._on_stale, self._lease_seconds, self._warn = on_stale, lease_seconds, warn
        self._reported: set[Entry] = set()

    def to_rebuild(self, graph: Graph) -> set[tuple[Node, tuple[str, ...]]]:
        """With the reasons. Where the cause lies behind deleted inputs, building those shows whether it matters."""
        found = set()
        for node, stale in graph.stale().items():
            if stale.own:
                found.add((node, tuple(stale.own)))
            elif reasons := (*stale.behind_deleted, *stale.inherited):
                found |= {(each, reasons) for each in node.inputs_read() if each.record is None}
        return {(node, reasons) for node, reasons in found if is_rebuilt_when_stale(node, self._on_stale)}

    def refuse_if_stale(self, graph: Graph) -> None:
        if self._on_stale == "error":
            unfinished = [node for node in graph if node.must_build and node.is_begun_with_other_code]
            entries = [
                node.entry("stale", node.reasons) for node in unfinished if not (node.step.cheap or node.is_forced)
            ]
            if entries := [*graph.stale_entries().values(), *entries]:
                raise StaleError(f"{by_cause('These steps are stale:', entries)}\n{STALE_REMEDY}", entries)

    def settle(self, graph: Graph, is_final: bool = False) -> None:
        """Before a run builds anything, and with `is_final` after it."""
        match self._on_stale:
            case "error":
                self.refuse_if_stale(graph)
            case "accept":
                if entries := self.accept(graph, set(graph)):
                    self._warn(by_cause("These stale steps are accepted as they were built:", entries))
            case "warn":
                self._warn_of_stale(graph)
            case "rebuild" if is_final:
                self._leave_added_files(graph)
                self._warn_of_stale(graph)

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
                entries.append(node.entry("stale", reasons))
                graph.store.replace(accepted(node, list(entries[-1].reasons)))
                node.inspect()
                leases.release(node.key)
        return entries

    def _warn_of_stale(self, graph: Graph) -> None:
        if news := [entry for entry in graph.stale_entries().values() if entry not in self._reported]:
            self._reported.update(news)
            heading = "Warning: these steps are stale, and are served as they were built:"
            self._warn(f"{by_cause(heading, news)}\n{STALE_REMEDY}")

    def _leave_added_files(self, graph: Graph) -> None:
        with Leases(graph.store, self._lease_seconds) as leases:
            for node, stale in graph.stale().items():
                if stale.added:
                    self._warn(f"{'; '.join(stale.added)}. {node.step} did not write that, and leaves it alone.")
                    rewrite(node, with_added_files_noted(node), leases)
                    node.difference.added.clear()
