"""A graph of steps beside the store: what is there, what is stale, and what must be built."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, Literal

from marin_steps._code.digest import Code, Roots, Sources
from marin_steps._errors import StepError, describe, first_few
from marin_steps._files import files_at
from marin_steps._identity.step import ArtifactStep
from marin_steps._planning.explain import History, code_changes
from marin_steps._store.manifest import Difference, compare, take_manifest
from marin_steps._store.records import Record, Store
from marin_steps._store.results import ResultReader
from marin_steps._summary import Entry


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Node:
    """A step in one store."""

    def __init__(self, step: ArtifactStep[Any], store: Store, code: Code, inputs: list[Node]) -> None:
        self.step, self.store, self.code, self.inputs = step, store, code, inputs
        self.key = step._key
        self.path = step._location or store.output(self.key)
        self.record: Record | None = None
        self.difference = Difference()
        self.must_build = False
        self.only_if_stale = False  # It is there, but an input is about to be built and may come out differently.
        self.reasons: list[str] = []

    @property
    def is_adopted(self) -> bool:
        return self.step._location is not None

    @property
    def is_intact(self) -> bool:
        return self.record is not None and not self.faults(self.difference)

    def inspect(self, reread: bool = False) -> None:
        self.record = self.store.read(self.key)
        if self.record is not None and self.record.fingerprint != self.step.fingerprint():
            raise StepError(f"{self.path} belongs to another step whose fingerprint starts alike. Change the version.")
        self.difference = self.compare(reread)

    def compare(self, reread: bool = False) -> Difference:
        """How the files differ from the record, now."""
        if self.record is None:
            return Difference()
        files = files_at(self.path) if self.is_adopted else self.store.files
        return compare(files, self.path, self.record.files, [*self.record.volatile, *self.step.volatile], reread)

    def faults(self, difference: Difference) -> list[str]:
        # An object store has no empty folders, so there a step without files has nothing that could be absent.
        if difference.absent and (difference.damaged or self.store.is_local):
            return [f"{self.path} is missing"]
        return first_few(difference.damaged + (difference.added if self.is_adopted else []))

    def staleness(self) -> list[str]:
        """Why the finished step is no longer what building it would give."""
        if self.record is None or self.is_adopted:
            return []
        reasons = code_changes(self.record.code, self.code.parts) + first_few(self.difference.added)
        for node in self.inputs:
            if node.record and not node.must_build and node.record.digest != self.record.inputs.get(node.key):
                reasons.append(f"input {node.step} now has other content than this step read")
        return reasons

    def input_digests(self) -> dict[str, str]:
        return {node.key: node.record.digest for node in self.inputs if node.record}

    def result(self) -> Any:
        assert self.record is not None
        reader = ResultReader(self.store.prefix, self.step.run, self.step.result_type)
        try:
            return reader.read(self.record.result, self.path)
        except (StepError, TypeError, ValueError, KeyError) as error:
            raise StepError(f"The stored result of {self.step} cannot be read: {describe(error)}.") from error

    def pinned(self) -> Record:
        """A record of adopted data as it is now."""
        step = self.step
        manifest = take_manifest(files_at(self.path), self.path, step.volatile)
        if not manifest:
            raise StepError(f"{step} adopts {self.path}, which was removed just now.")
        identity = step.name, step.version, step.fingerprint(), step._request.config
        return Record(*identity, files=manifest, volatile=list(step.volatile), finished=now(), location=self.path)

    def change_since_adoption(self) -> str | None:
        if not self.is_adopted or self.difference.absent or not (faults := self.faults(self.difference)):
            return None
        remedy = f"Give it a new version, or restore it, or delete {self.store.record_path(self.key)} to pin anew."
        return "\n  ".join([f"{self.step} has changed since it was adopted:", *faults]) + f"\n{remedy}"

    def entry(self, state: Literal["cached", "stale", "build"], reasons: Iterable[str] = ()) -> Entry:
        return Entry(self.step.name, self.step.version, self.step.fingerprint(), state, tuple(reasons))

    def status(self) -> Entry | None:
        """None for a step that is not in the store and that nothing needs."""
        if self.must_build:
            return self.entry("build", self.reasons)
        if stale := self.staleness():
            return self.entry("stale", stale)
        return self.entry("cached") if self.is_intact else None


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

    def __init__(self, targets: Iterable[ArtifactStep[Any]], store: Store, sources: Sources) -> None:
        self.store = store
        self.nodes: dict[str, Node] = {}
        targets = as_steps(targets)
        codes: dict[object, Code] = {}  # The steps of a sweep share their function, which is then read once.
        for step in in_order(targets):
            roots = Roots.of(step)
            if (code := codes.get(roots.identity)) is None:
                code = codes[roots.identity] = Code() if step._location else sources.code_of(roots)
            if twin := self.nodes.get(step.fingerprint()):
                _refuse_if_different(twin, step, code)
            else:
                inputs = dict.fromkeys(self.nodes[each.fingerprint()] for each in step._request.dependencies)
                self.nodes[step.fingerprint()] = Node(step, store, code, list(inputs))
        self.targets = [self.nodes[step.fingerprint()] for step in targets]

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def inspect(self) -> None:
        """Reads the store afresh, and forgets any plan."""
        for node in self:
            node.must_build = node.only_if_stale = False
        with ThreadPoolExecutor(16) as pool:
            list((map if self.store.is_local else pool.map)(Node.inspect, self))

    def stale(self) -> dict[Node, list[str]]:
        return {node: reasons for node in self if not node.must_build and (reasons := node.staleness())}

    def plan(self, rebuild: Iterable[Node] = ()) -> None:
        """Marks what must be built: what is asked for and missing, and so on up, but no further than is needed."""
        forced = set(rebuild)
        needed = {*self.targets, *forced}
        history = functools.cache(lambda name: History(list(self.store.records_named(name))))
        if changes := [change for node in self if (change := node.change_since_adoption())]:
            raise StepError("\n".join(first_few(changes, 20)))
        for node in reversed(self.nodes.values()):
            if node.is_adopted and node.record is None:
                # Pinned whenever it is there: only so can it be compared with what finished steps once read.
                node.difference.absent = node not in needed and not files_at(node.path).tree(node.path)
                node.must_build, node.reasons = not node.difference.absent, ["not pinned yet"]
            elif node in needed and (not node.is_intact or (node in forced and not node.is_adopted)):
                node.must_build, node.reasons = True, self._why(node, history)
                needed.update(node.inputs)

    def _why(self, node: Node, history: Callable[[str], History]) -> list[str]:
        if node.record is not None:
            return node.faults(node.difference) or node.staleness() or ["rebuild requested"]
        if self.store.files.read(self.store.record_path(node.key)) is not None:
            return [f"{self.store.record_path(node.key)} is damaged"]
        if node.step.resumable and self.store.read_partial(node.key):
            return ["an earlier attempt did not finish"]
        return history(node.step.name).explain_miss(node.step)

    def follow_rebuilds(self) -> None:
        """Also marks each finished step below one that is to be built, in case it turns stale."""
        for node in self:
            if not node.must_build and node.is_intact and any(each.must_build for each in node.inputs):
                node.must_build = node.only_if_stale = True


def _refuse_if_different(twin: Node, step: ArtifactStep[Any], code: Code) -> None:
    if step._location != twin.step._location:
        raise StepError(f"{step} adopts both {twin.path} and {step._location}. Give each its own name.")
    if step.run is not twin.step.run and not code.is_same(twin.code):
        detail = "; ".join(code_changes(twin.code.parts, code.parts)) or "they capture different objects"
        raise StepError(
            f"Two steps are called {step} and have the same config, but different run functions ({detail}). "
            "Give them different names, or put what differs in the config."
        )


def restamped(node: Node) -> Record:
    assert node.record is not None
    return dataclasses.replace(node.record, files=node.record.files | node.difference.restamped)
