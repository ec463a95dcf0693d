"""The front door: plan, run, read results, and settle stale steps."""

import contextlib
import dataclasses
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar, cast, get_args

from marin_steps._backends.in_process import InProcess
from marin_steps._code.digest import Code, Sources
from marin_steps._code.modules import library_version
from marin_steps._display.progress import display
from marin_steps._engine.backend import Backend
from marin_steps._engine.prerequisites import refuse_if_lacking
from marin_steps._engine.scheduler import Scheduler
from marin_steps._errors import StepError, describe, first_few, is_storage_error
from marin_steps._files import resolve_prefix
from marin_steps._identity.step import ArtifactStep
from marin_steps._planning.graph import Graph, Node, as_steps, now, restamped
from marin_steps._store.lease import Leases
from marin_steps._store.manifest import take_manifest
from marin_steps._store.records import Record, Store
from marin_steps._summary import Entry, Failure, Summary

T = TypeVar("T")
OnStale = Literal["warn", "error", "rebuild", "accept"]


class StepRunner:
    """Builds steps in the store at `prefix`, else at $MARIN_PREFIX, else at ./marin-store.

    `on_stale` says what becomes of a stale step: served with a warning, refused, rebuilt or accepted. A runner on
    another machine that falls silent for `lease_seconds` loses its steps to whoever wants them.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        on_stale: OnStale = "warn",
        progress: bool = True,
        *,
        lease_seconds: float = 60.0,
    ) -> None:
        if on_stale not in get_args(OnStale):
            raise StepError(f'on_stale must be "warn", "error", "rebuild" or "accept", not {on_stale!r}.')
        if backend is not None and not isinstance(backend, Backend):
            raise StepError(f"backend must be InProcess(), LocalWorkers() or Ray(), not {backend!r}.")
        if not lease_seconds > 0:
            raise StepError(f"lease_seconds must be positive, not {lease_seconds!r}.")
        self._store = Store(resolve_prefix(prefix))
        self._backend = backend or InProcess()
        self._on_stale, self._progress, self._lease_seconds = on_stale, progress, lease_seconds
        self._sources = Sources()
        self._warned: set[str] = set()

    @property
    def prefix(self) -> str:
        return self._store.prefix

    def plan(self, steps: Iterable[ArtifactStep[Any]]) -> list[Entry]:
        """What `run` would do and why, inputs first. It writes nothing. It omits deleted steps that nothing needs."""
        with self._store_errors():
            graph = self._graph(steps)
            graph.inspect()
            graph.plan()
        entries = ((node, node.status()) for node in graph)
        return [_with_upgrades(entry, node) for node, entry in entries if entry]

    def check(self, steps: Iterable[ArtifactStep[Any]]) -> None:
        """Raises as `run` would if what must be built lacks hardware or outside data. It writes nothing."""
        with self._store_errors():
            graph = self._graph(steps)
            graph.inspect()
            graph.plan()
            refuse_if_lacking(graph, self._backend)

    def run(self, steps: Iterable[ArtifactStep[Any]], *, rebuild: Iterable[ArtifactStep[Any]] = ()) -> Summary:
        """Builds what is missing, and `rebuild` even if it is there. If a step fails, raises once the rest is done."""
        rebuild = as_steps(rebuild)
        graph = self._graph([*as_steps(steps), *rebuild])
        forced = [graph.nodes[step.fingerprint()] for step in rebuild]
        built: dict[Node, list[str]] = {}
        handled: set[tuple[Node, tuple[str, ...]]] = set()
        while True:
            with self._store_errors():
                graph.inspect()
                if self._on_stale == "rebuild":
                    stale = {(node, tuple(reasons)) for node, reasons in graph.stale().items()} - handled
                    forced += [node for node, _ in stale]
                    handled |= stale
                graph.plan(forced)
                refuse_if_lacking(graph, self._backend)
                if self._on_stale == "rebuild":
                    graph.follow_rebuilds()
                built |= {node: node.reasons for node in self._pin_adopted(graph)}
                self._settle_stale(graph)
            scheduler = self._build(graph)
            built |= {node: node.reasons for node in scheduler.built}
            # One pass is enough, unless a step turned stale whose other inputs have been deleted.
            forced = [node for node in forced if node.must_build]
            is_unsettled = any(node.must_build for node in graph) or graph.stale()
            if scheduler.failures or self._on_stale != "rebuild" or not is_unsettled or not scheduler.built:
                break
        try:
            if scheduler.failures:
                raise StepError(str(_summary(graph, built, scheduler.failures))) from scheduler.first_error
            if built:  # An input that was just built may have come out differently.
                with self._store_errors():
                    self._settle_stale(graph, is_final=True)
        except StepError as error:
            error.summary = _summary(graph, built, scheduler.failures)
            raise
        return _summary(graph, built, {})

    def result(self, step: ArtifactStep[T]) -> T:
        """What the finished step returned, or an `Artifact` with its path if that was None."""
        node = Node(as_steps([step])[0], self._store, Code(), [])
        with self._store_errors():
            node.inspect()
        if not node.is_intact:
            why = "; ".join(node.faults(node.difference)) or "it has not been built"
            raise StepError(f"{step} has no result in {self.prefix}: {why}.")
        return cast(T, node.result())

    def accept(self, steps: Iterable[ArtifactStep[Any]]) -> list[Entry]:
        """Declares that these steps' outputs are right for today's code and inputs. Returns those that were stale."""
        graph = self._graph(steps)
        with self._store_errors():
            graph.inspect()
            stale = graph.stale()
            return self._accept([node for node in dict.fromkeys(graph.targets) if node in stale])

    def _accept(self, nodes: list[Node]) -> list[Entry]:
        accepted = []
        with Leases(self._store, self._lease_seconds) as leases:
            for node in nodes:
                if not leases.acquire(node.key):
                    raise StepError(f"{node.step} cannot be accepted while another runner builds it.")
                node.inspect()
                if reasons := node.staleness():
                    self._store.replace(_accepted(node, reasons))
                    node.inspect()
                    accepted.append(node.entry("stale", reasons))
                leases.release(node.key)
        return accepted

    def _build(self, graph: Graph) -> Scheduler:
        nodes = [node for node in graph if node.must_build]
        leases = Leases(self._store, self._lease_seconds, self._backend._has_remote_workers)
        with leases, display(nodes, self._progress, self._warned) as shown:
            self._refresh_stamps(graph, leases)
            scheduler = Scheduler(nodes, self._backend, leases, shown, resume_other_code=self._on_stale != "rebuild")
            scheduler.run()
        for module in {module for node in scheduler.built for module in node.code.modules}:
            if module.is_edited():
                self._warn(f"Warning: {module.path} was edited while steps that use it ran. They may now be stale.")
        return scheduler

    def _graph(self, steps: Iterable[ArtifactStep[Any]]) -> Graph:
        self._sources.refresh()
        return Graph(steps, self._store, self._sources)

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_storage_error(error):
                raise StepError(f"Cannot use the store {self.prefix} or an input: {describe(error)}") from error
            raise

    def _pin_adopted(self, graph: Graph) -> list[Node]:
        """Pins the outside data that is new, before anything runs."""
        pinned = []
        for node in graph:
            if node.is_adopted and node.must_build:
                record = node.pinned()
                self._store.files.make_folder(self._store.books(node.step.name))
                if not self._store.create(record) and self._store.read(node.key) is None:
                    self._store.replace(record)
                node.inspect()
                if change := node.change_since_adoption():  # Another runner pinned it first.
                    raise StepError(change)
                node.must_build = False
                pinned.append(node)
            elif node.is_adopted and node.difference.absent:
                self._warn(f"Warning: {node.step} is not at {node.path}, so it was not checked. No step needs it now.")
        return pinned

    def _refresh_stamps(self, graph: Graph, leases: Leases) -> None:
        """Notes that touched or copied files proved the same, so that the next check need not read them."""
        for node in graph:
            if node.difference.restamped and node.is_intact and not node.must_build:
                record = restamped(node)
                with contextlib.suppress(OSError):  # A store may be read-only.
                    if leases.acquire(node.key) and self._store.read(node.key) == node.record:
                        self._store.replace(record)
                leases.release(node.key)
                node.record = record

    def _settle_stale(self, graph: Graph, is_final: bool = False) -> None:
        stale = graph.stale()
        entries = [node.entry("stale", reasons) for node, reasons in stale.items()]
        remedy = "\nRebuild them, or accept them if the change is harmless."
        if not stale or (self._on_stale == "rebuild" and not is_final):
            return
        if self._on_stale == "error":
            raise StepError(_listing("These steps are stale:", entries) + remedy)
        if self._on_stale == "accept":
            self._warn(_listing("These stale steps are accepted as they were built:", self._accept(list(stale))))
        elif news := [entry for entry in entries if str(entry) not in self._warned]:
            self._warned.update(map(str, news))
            self._warn(_listing("Warning: these steps are stale, and are served as they were built:", news) + remedy)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            print(text, file=sys.stderr, flush=True)


def _summary(graph: Graph, built: dict[Node, list[str]], failures: dict[Node, Failure]) -> Summary:
    served = {node: entry for node in graph if not node.must_build and (entry := node.status())}
    return Summary(
        built=tuple(node.entry("build", reasons) for node, reasons in built.items()),
        cached=tuple(entry for node, entry in served.items() if node not in built and node.is_intact),
        stale=tuple(entry for entry in served.values() if entry.state == "stale"),
        failed=tuple(failures.values()),
        blocked=tuple(node.entry("build", node.reasons) for node in graph if node.must_build and node not in failures),
    )


def _listing(heading: str, entries: list[Entry]) -> str:
    """Steps that are stale for the same reasons are listed together."""
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for entry in entries:
        groups[entry.reasons].append(f"{entry.name}@{entry.version}")
    blocks = ["\n    ".join([", ".join(first_few(names)), *reasons]) for reasons, names in groups.items()]
    return "\n  ".join([heading, *first_few(blocks, 20)])


def _with_upgrades(entry: Entry, node: Node) -> Entry:
    if entry.state == "build" or node.record is None:
        return entry
    upgrades = [
        f"note: built with {name} {version}, and {installed} is installed"
        for name, version in node.record.libraries.items()
        if (installed := library_version(name)) not in (version, None)
    ]
    return dataclasses.replace(entry, reasons=(*entry.reasons, *upgrades))


def _accepted(node: Node, reasons: list[str]) -> Record:
    assert node.record is not None
    record = node.record
    has_new_files = node.is_intact and node.difference.added
    return dataclasses.replace(
        record,
        code=node.code.parts,
        inputs=record.inputs | node.input_digests(),
        files=take_manifest(node.store.files, node.path, node.step.volatile) if has_new_files else record.files,
        accepted=[*record.accepted, {"at": now(), "reasons": reasons}],
    )
