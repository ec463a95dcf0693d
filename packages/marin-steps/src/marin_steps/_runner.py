"""The front door: plan, run, read results, and settle stale steps."""

import contextlib
import dataclasses
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar, cast

from ._backend import Backend
from ._code import Code, Sources
from ._errors import StepError, describe, first_few
from ._files import resolve_prefix
from ._graph import Graph, Node, as_steps, now, restamped
from ._in_process import InProcess
from ._lease import Leases
from ._manifest import take_manifest
from ._modules import library_version
from ._progress import display
from ._resources import Resources
from ._scheduler import Scheduler
from ._step import ArtifactStep
from ._store import Record, Store
from ._summary import Entry, Summary

T = TypeVar("T")


class StepRunner:
    """Builds steps in the store at `prefix`, else at $MARIN_PREFIX, else at ./marin-store.

    A stale step is served with a warning, or refused if `on_stale` is "error". A runner on another machine that
    falls silent for `lease_seconds` loses its steps to whoever wants them.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        on_stale: Literal["warn", "error"] = "warn",
        progress: bool = True,
        *,
        lease_seconds: float = 60.0,
    ) -> None:
        if on_stale not in ("warn", "error"):
            raise StepError(f'on_stale must be "warn" or "error", not {on_stale!r}.')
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
        """What `run` would do and why, inputs first. It writes nothing. Deleted steps that nothing needs are left out."""
        with self._store_errors():
            graph = self._graph(steps)
            graph.plan()
        entries = ((node, node.status()) for node in graph)
        return [_with_upgrades(entry, node) for node, entry in entries if entry]

    def run(self, steps: Iterable[ArtifactStep[Any]], *, rebuild: Iterable[ArtifactStep[Any]] = ()) -> Summary:
        """Builds what is missing, and `rebuild` even if it is there. If a step fails, raises once the rest is done."""
        rebuild = as_steps(rebuild)
        with self._store_errors():
            graph = self._graph([*as_steps(steps), *rebuild])
            graph.plan(rebuild)
            self._refuse_missing_hardware(graph)
            self._settle_adopted(graph)
        self._report_stale(graph)
        pinned = [node for node in graph if node.is_adopted and node.reasons]
        nodes = [node for node in graph if node.must_build]
        leases = Leases(self._store, self._lease_seconds, self._backend._has_remote_workers)
        with leases, display(nodes, self._progress) as shown:
            self._refresh_stamps(graph, leases)
            scheduler = Scheduler(nodes, self._backend, leases, shown)
            scheduler.run()
        for module in {module for node in scheduler.built for module in node.code.modules}:
            if module.is_edited():
                self._warn(f"Warning: {module.path} was edited while steps that use it ran. They may now be stale.")

        built = dict.fromkeys([*pinned, *scheduler.built])
        served = {node: entry for node in graph if not node.must_build and (entry := node.status())}
        summary = Summary(
            built=tuple(node.entry("build", node.reasons) for node in built),
            cached=tuple(entry for node, entry in served.items() if node not in built and node.is_intact),
            stale=tuple(entry for entry in served.values() if entry.state == "stale"),
            failed=tuple(scheduler.failures.values()),
            blocked=tuple(n.entry("build", n.reasons) for n in nodes if n.must_build and n not in scheduler.failures),
        )
        try:
            if summary.failed:
                raise StepError(str(summary)) from scheduler.first_error
            self._report_stale(graph)  # An input that was just rebuilt may have come out differently.
        except StepError as error:
            error.summary = summary
            raise
        return summary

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
        accepted = []
        with self._store_errors(), Leases(self._store, self._lease_seconds) as leases:
            graph = self._graph(steps)
            targets = set(graph.targets)
            graph.inspect()
            for node in graph:
                if node in targets and node.staleness():
                    if not leases.acquire(node.key):
                        raise StepError(f"{node.step} is being built by another runner.")
                    node.inspect()
                    if reasons := node.staleness():
                        node.record = _accepted(node, reasons)
                        self._store.replace(node.record)
                        accepted.append(node.entry("stale", reasons))
        return accepted

    def _graph(self, steps: Iterable[ArtifactStep[Any]]) -> Graph:
        return Graph(steps, self._store, self._sources)

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each cloud client has errors of its own, for missing credentials or a host that does not answer.
            origin = type(error).__module__.partition(".")[0]
            if isinstance(error, OSError) or origin in ("botocore", "aiohttp", "gcsfs", "google", "httpx", "httpx2"):
                raise StepError(f"Cannot use the store {self.prefix} or an input: {describe(error)}") from error
            raise

    def _refuse_missing_hardware(self, graph: Graph) -> None:
        wanting: defaultdict[Resources, list[str]] = defaultdict(list)
        for node in graph:
            if node.must_build and not node.is_adopted:
                wanting[node.step.resources].append(str(node.step))
        problems = [
            f"{', '.join(first_few(names, 2))}: {resources} needed, but {lack}."
            for resources, names in wanting.items()
            if (lack := self._backend._lacks(resources))
        ]
        if problems:
            raise StepError("\n  ".join(["Nothing was run, because hardware is missing:", *problems]))

    def _settle_adopted(self, graph: Graph) -> None:
        """Pins the outside data that is needed and new, before anything runs."""
        problems = []
        for node in graph:
            if node.is_adopted and node.must_build:
                try:
                    record = node.pinned()
                except StepError as error:
                    problems.append(str(error))
                    continue
                self._store.files.make_folder(self._store.books(node.step.name))
                if not self._store.create(record) and self._store.read(node.key) is None:
                    self._store.replace(record)
                node.inspect()
                node.refuse_if_changed()
                node.must_build = False
            elif node.is_adopted and node.difference.absent:
                self._warn(f"Warning: {node.step} is not at {node.path}, so it was not checked. No step needs it now.")
        if problems:
            raise StepError("\n".join(first_few(problems, 20)))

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

    def _report_stale(self, graph: Graph) -> None:
        stale = [node.entry("stale", why) for node in graph if not node.must_build and (why := node.staleness())]
        if self._on_stale == "error" and stale:
            raise StepError(_stale_report("These steps are stale:", stale))
        if news := [entry for entry in stale if str(entry) not in self._warned]:
            self._warned.update(map(str, news))
            self._warn(_stale_report("Warning: these steps are stale, and are served as they were built:", news))

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            print(text, file=sys.stderr, flush=True)


def _stale_report(heading: str, entries: list[Entry]) -> str:
    """Steps that are stale for the same reasons are listed together."""
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for entry in entries:
        groups[entry.reasons].append(f"{entry.name}@{entry.version}")
    blocks = ["\n    ".join([", ".join(first_few(names)), *reasons]) for reasons, names in groups.items()]
    return "\n  ".join([heading, *first_few(blocks, 20)]) + "\nRebuild them, or accept them if the change is harmless."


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
