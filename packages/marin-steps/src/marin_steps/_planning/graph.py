"""A graph of steps beside the store: what is there, and what must be built."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from marin_steps._code.changes import code_changes
from marin_steps._code.digest import Roots, code_of
from marin_steps._code.reach import Code, Sources
from marin_steps._code.values import Values
from marin_steps._errors import StepError, first_few
from marin_steps._identity.step import ArtifactStep
from marin_steps._planning import adoption
from marin_steps._planning.explain import History
from marin_steps._planning.node import Node
from marin_steps._planning.staleness import Stale, find_stale
from marin_steps._store.aliases import Aliases
from marin_steps._store.manifest import Difference
from marin_steps._store.output import Output
from marin_steps._store.records import Store
from marin_steps._summary import Entry

__all__ = ["Graph", "Node", "as_steps", "in_order"]


def in_order(steps: Iterable[ArtifactStep[Any]]) -> Iterator[ArtifactStep[Any]]:
    """Every step object once, each after its dependencies."""
    seen: set[int] = set()
    pending = [(step, False) for step in reversed(list(steps))]
    while pending:
        step, is_expanded = pending.pop()
        if is_expanded:
            yield step
        elif id(step) not in seen:
            seen.add(id(step))
            pending += [(step, True), *((dependency, False) for dependency in reversed(step._request.dependencies))]


def as_steps(given: Any) -> list[ArtifactStep[Any]]:
    steps = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for step in steps:
        if not isinstance(step, ArtifactStep):
            raise StepError(f"Expected steps, and got {step!r}.")
    return steps


class Graph:
    """The steps that `targets` need, in order, as the store holds them now. Making one writes nothing."""

    def __init__(self, targets: Iterable[ArtifactStep[Any]], store: Store, aliases: Aliases, sources: Sources) -> None:
        self.store, self._aliases = store, aliases
        self.nodes: dict[str, Node] = {}  # By the keys under which they are stored.
        self.values = Values(sources)
        self.unsaved_pins: set[Node] = set()
        targets = as_steps(targets)
        codes: dict[object, Code] = {}  # The steps of a sweep share their function, which is then read once.
        for step in in_order(targets):
            roots = Roots.of(step)
            if (code := codes.get(roots.identity)) is None:
                code = codes[roots.identity] = Code() if step._location else code_of(roots, self.values)
            key = aliases.key_of(step)
            if (twin := self.nodes.get(key)) is None:
                dependencies = {each._key: self.node_of(each) for each in step._request.dependencies}
                self.nodes[key] = Node(step, key, store, code, dependencies)
            elif twin.step == step:  # Otherwise an alias has declared the two the same.
                _refuse_if_different(twin, step, code)
                twin.twins.append(step)
        self.targets = list(map(self.node_of, targets))
        self._wanted_whole = {self.node_of(step) for step in targets if not step._is_result_only}

    def node_of(self, step: ArtifactStep[Any]) -> Node:
        return self.nodes[self._aliases.key_of(step)]

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def inspect(self) -> None:
        """Reads the store afresh, and forgets any plan."""
        self.unsaved_pins.clear()
        for node in self:
            node.must_build = node.only_if_stale = node.is_forced = False
            node.partial = None
        # A missing file costs a request where it is remote, as adopted data may be even if the store is not.
        remote = {node for node in self if "://" in node.path or not self.store.is_local}
        with ThreadPoolExecutor(16) as pool:
            inspected = pool.map(Node.inspect, remote)
            for node in self:
                if node not in remote:
                    node.inspect()
            list(inspected)
        self._review_adopted()

    def _review_adopted(self) -> None:
        feeds_finished: set[Node] = set()
        for node in reversed(self.nodes.values()):
            if node.record is not None or node in feeds_finished:
                feeds_finished.update(node.inputs)
        for node in self:
            if node.is_adopted:
                adoption.refuse_if_it_holds_the_store(node)
        mended = adoption.mended([node for node in self if adoption.has_changed(node)], self)
        for node in self:
            if node in mended:
                node.record = None
                node.difference = node.compare()
            if node.is_adopted and node.record is None:
                # It is pinned whenever it is there: only so can it be compared with what finished steps once read.
                node.must_build = not node.difference.absent
                node.reasons = ["mended since a step failed on it" if node in mended else "not pinned yet"]
            if node in feeds_finished and not adoption.has_changed(node):
                self.pin(node)

    def pin(self, node: Node) -> None:
        """Completes the record of adopted data, in memory."""
        if adoption.lacks_pins(node):
            node.record, node.difference = adoption.pinned(node), Difference(restamped=node.difference.restamped)
            self.unsaved_pins.add(node)

    def stale(self) -> dict[Node, Stale]:
        return find_stale(self)

    def stale_entries(self) -> dict[Node, Entry]:
        return {node: node.entry("stale", stale.reasons) for node, stale in self.stale().items()}

    def entries(self) -> dict[Node, Entry]:
        """Of all steps but those that are not in the store and that nothing needs."""
        stale, entries = self.stale_entries(), {}
        for node in self:
            if node.must_build:
                entries[node] = node.entry("build", node.reasons)
            elif node in stale:
                entries[node] = stale[node]
            elif node.has_result:
                entries[node] = node.entry("cached")
        return entries

    def plan(self, rebuild: Iterable[Node] = ()) -> None:
        """Marks what must be built: what is asked for and missing, and so on up, but no further than is needed."""
        if changes := [adoption.refusal(node) for node in self if adoption.has_changed(node)]:
            raise StepError("\n".join(first_few(changes, 20)))
        forced = {node for node in rebuild if not node.is_adopted}
        needed, needed_whole = {*self.targets, *forced}, set(self._wanted_whole)
        history = functools.cache(lambda name: History(list(self.store.records_named(name))))
        for node in reversed(self.nodes.values()):
            is_served = node.is_intact if node in needed_whole else node.has_result
            if node in needed and (node in forced or not is_served):
                node.must_build, node.is_forced = True, node in forced
                needed.update(node.inputs)
                needed_whole.update(filter(node.reads_files_of, node.inputs))
        for node in filter(lambda node: node.must_build, self):
            if not node.is_adopted:
                node.reasons = self._why(node, history)
            elif node.difference.absent:
                node.reasons = [f"{node.path} {adoption.absence(node)}"]

    def _why(self, node: Node, history: Callable[[str], History]) -> list[str]:
        if node.record is not None:
            return node.faults(node.difference) or node.staleness() or ["rebuild requested"]
        if node.found.damaged:
            return node.found.damaged
        if node.step.resumable and (partial := self.store.find_partial(node.key).value):
            if node.can_resume(partial) and Output(self.store, node.key).present():
                node.partial = partial
            return list(node.code_changes().reasons) or ["an earlier attempt did not finish"]
        return history(node.step.name).explain_miss(node.step.version, node.config, {each.key for each in node.inputs})

    def follow_rebuilds(self) -> None:
        """Also marks each finished step below one that is to be built, in case it turns stale."""
        for node in self:
            if not node.must_build and node.has_result and any(each.must_build for each in node.inputs):
                node.must_build = node.only_if_stale = node.is_forced = True


def _refuse_if_different(twin: Node, step: ArtifactStep[Any], code: Code) -> None:
    if step._location != twin.step._location:
        raise StepError(f"{step} adopts both {twin.path} and {step._location}. Give each its own name.")
    if step._location and step._selection.patterns != twin.step._selection.patterns:
        raise StepError(f"{step} is adopted twice, with different files. Give each its own name.")
    is_same_function = step.run is twin.step.run
    if (is_same_function and step._request.classes == twin.step._request.classes) or code.is_same(twin.code):
        return
    detail = "; ".join(code_changes(twin.code.parts, code).reasons) or "they capture different objects"
    what = "classes of one name in it" if is_same_function else "run functions"
    raise StepError(
        f"Two steps are called {step} and have the same config, but different {what} ({detail}). "
        "Give them different names, or put what differs in the config."
    )
