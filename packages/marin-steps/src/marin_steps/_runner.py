"""The front door: plan, run, read results, and settle stale steps."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar, cast, get_args

from marin_steps._backends.in_process import InProcess
from marin_steps._code.loading import split_name
from marin_steps._code.modules import Module, library_version
from marin_steps._code.reach import Code, Sources
from marin_steps._display.progress import display
from marin_steps._display.warnings import by_cause, notes, warnings_about
from marin_steps._engine.backend import Backend
from marin_steps._engine.prerequisites import refuse_if_lacking
from marin_steps._engine.scheduler import Scheduler
from marin_steps._errors import StepError, describe, is_storage_error
from marin_steps._files import resolve_prefix
from marin_steps._identity.step import ArtifactStep
from marin_steps._planning.adoption import bytes_to_pin, save_pins
from marin_steps._planning.graph import Graph, as_steps
from marin_steps._planning.node import Node
from marin_steps._planning.staleness import OnStale, reordered_in_twins
from marin_steps._planning.upkeep import keep_up
from marin_steps._secrets import safe_cause, without_secrets
from marin_steps._settling import Settler
from marin_steps._store.aliases import Aliases
from marin_steps._store.claims import claim, default_owner
from marin_steps._store.garbage import Garbage, Wanted, collect
from marin_steps._store.lease import Leases, is_active, newest
from marin_steps._store.records import Store
from marin_steps._summary import Entry, Failure, Summary

T = TypeVar("T")

_WORTH_A_WORD = 2 << 30


class StepRunner:
    """Builds steps in the store at `prefix`, else at $MARIN_PREFIX, else at ./marin-store.

    `on_stale` says what becomes of a stale step: it stops the run, is rebuilt, is accepted, is served with a warning,
    or is served to a program that reports `Summary.stale` itself. A runner on another machine that falls silent for
    `lease_seconds` loses its steps to whoever wants them. `owner` names the pipeline, so that no other's `garbage`
    takes its steps. By default that is the running script.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        on_stale: OnStale = "error",
        progress: bool = True,
        *,
        lease_seconds: float = 60.0,
        owner: str | None = None,
    ) -> None:
        if on_stale not in get_args(OnStale):
            raise StepError(f'on_stale must be "error", "rebuild", "accept", "warn" or "serve", not {on_stale!r}.')
        if backend is not None and not isinstance(backend, Backend):
            raise StepError(f"backend must be InProcess(), LocalWorkers(), Ray() or Slurm(), not {backend!r}.")
        if not lease_seconds > 0:
            raise StepError(f"lease_seconds must be positive, not {lease_seconds!r}.")
        self._store = Store(resolve_prefix(prefix))
        self._backend = backend or InProcess()
        self._on_stale, self._progress, self._lease_seconds = on_stale, progress, lease_seconds
        self._owner = owner or default_owner()
        self._sources = Sources()
        self._files_run: dict[str, Module] = {}  # By path: those that came through `import_file`.
        self._warned: set[str] = set()
        self._settler = Settler(on_stale, lease_seconds, self._warn)

    @property
    def prefix(self) -> str:
        return self._store.prefix

    def key(self, step: ArtifactStep[Any]) -> str:
        """Under which the step is stored: NAME/VERSION-FINGERPRINT12, its own or that of its alias."""
        return self._aliases.key_of(as_steps([step])[0])

    def path(self, step: ArtifactStep[Any]) -> str:
        """The step's output folder, or where adopted data lies."""
        return step._location or self._store.output(self.key(step))

    def has(self, step: ArtifactStep[Any]) -> bool:
        """Whether the step has a result, stale or not."""
        return self._inspected(step).has_result

    def is_intact(self, step: ArtifactStep[Any]) -> bool:
        """Whether it has a result, and all its files are there too."""
        return self._inspected(step).is_intact

    def state(self, key: str) -> Literal["finished", "running", "failed", "stopped", "waiting"]:
        """A quick look at the step with that key, from any machine. It checks neither its files nor its code."""
        with self._store_errors():
            if self._store.files.read(self._store.record_path(key)) is not None:
                return "finished"
            attempts, owner = newest(self._store, key)
            if is_active(owner):
                return "running"
            partial = self._store.find_partial(key).value if attempts else None
        return "waiting" if partial is None else "failed" if partial.failed else "stopped"

    def plan(self, steps: Iterable[ArtifactStep[Any]]) -> list[Entry]:
        """What `run` would do and why, inputs first. It writes nothing. It omits deleted steps that nothing needs."""
        return [_with_notes(entry, node) for node, entry in self._planned(steps).entries().items()]

    def check(self, steps: Iterable[ArtifactStep[Any]]) -> None:
        """Raises as `run` would if a step is stale, or if hardware or outside data is missing. It writes nothing."""
        with self._store_errors():
            graph = self._graph(steps)
            graph.inspect()
            graph.plan(node for node, _ in self._settler.to_rebuild(graph))
            refuse_if_lacking(graph, self._backend)
            self._settler.refuse_if_stale(graph)

    def run(self, steps: Iterable[ArtifactStep[Any]], *, rebuild: Iterable[ArtifactStep[Any]] = ()) -> Summary:
        """Builds what is missing, and `rebuild` even if it is there. If a step fails, raises once the rest is done."""
        rebuild = as_steps(rebuild)
        graph = self._graph([*as_steps(steps), *rebuild])
        self._refuse_if_files_were_reloaded(graph)
        forced = list(map(graph.node_of, rebuild))
        built: dict[Node, list[str]] = {}
        failures: dict[Node, Failure] = {}
        handled: set[tuple[Node, tuple[str, ...]]] = set()
        try:
            # One pass is enough, unless a step turns stale on the way and cannot be rebuilt then and there.
            while True:
                with self._store_errors():
                    graph.inspect()
                    stale = self._settler.to_rebuild(graph) - handled
                    handled |= stale
                    forced += [node for node, _ in stale]
                    graph.plan(forced)
                    built |= self._prepare(graph)
                scheduler = self._build(graph)
                built |= {node: node.reasons for node in scheduler.built}
                if failures := scheduler.failures:
                    raise StepError(str(_summary(graph, built, failures))) from safe_cause(scheduler.first_error)
                forced = [node for node in forced if node.must_build]
                is_more_stale = scheduler.built and self._settler.to_rebuild(graph) - handled
                if not is_more_stale and not any(node.must_build for node in graph):
                    break
            if built or self._on_stale == "rebuild":  # An input that was just built may have come out differently.
                with self._store_errors():
                    self._settler.settle(graph, is_final=True)
        except StepError as error:
            if built or failures:
                error.summary = _summary(graph, built, failures)
            raise
        return _summary(graph, built, {})

    def result(self, step: ArtifactStep[T]) -> T:
        """What the finished step returned, or an `Artifact` with its path if that was None."""
        node = self._inspected(step)
        if not node.has_result:
            why = "; ".join(node.faults(node.difference) or node.found.damaged) or "it has not been built"
            raise StepError(f"{step} has no result in {self.prefix}: {why}.")
        return cast(T, node.result())

    def garbage(
        self,
        keep: Iterable[ArtifactStep[Any]],
        delete: bool = False,
        *,
        owners: Iterable[str] = (),
        unclaimed: bool = False,
    ) -> list[Garbage]:
        """What the store holds apart from `keep` and its dependencies. With `delete`, what nobody wants is deleted.

        That is what only this runner's owner and `owners` have used, so `keep` must be all that they still want. With
        `unclaimed`, it is also what has no known owner.
        """
        owners = [owners] if isinstance(owners, str) else owners
        wanted = Wanted({node.key for node in self._graph(keep)}, {self._owner, *owners}, unclaimed)
        with self._store_errors(), Leases(self._store, self._lease_seconds) as leases:
            return list(collect(self._store, wanted, leases if delete else None))

    def accept(self, steps: Iterable[ArtifactStep[Any]]) -> list[Entry]:
        """Declares that these steps' outputs are right for today's code and inputs. Returns those that were stale."""
        graph = self._graph(steps)
        with self._store_errors():
            graph.inspect()
            return self._settler.accept(graph, set(graph.targets))

    @functools.cached_property
    def _aliases(self) -> Aliases:
        with self._store_errors():
            return Aliases.read(self._store)

    def _inspected(self, step: ArtifactStep[Any]) -> Node:
        node = Node(step, self.key(step), self._store, Code(), {})
        with self._store_errors():
            node.inspect()
        return node

    def _planned(self, steps: Iterable[ArtifactStep[Any]]) -> Graph:
        with self._store_errors():
            graph = self._graph(steps)
            graph.inspect()
            graph.plan(node for node, _ in self._settler.to_rebuild(graph) if node.step.cheap)
        return graph

    def _prepare(self, graph: Graph) -> dict[Node, list[str]]:
        """All that comes between a plan and its first step. Returns the outside data that was pinned, and why."""
        refuse_if_lacking(graph, self._backend)
        self._claim(graph)
        pinned = {node: node.reasons for node in self._pin_adopted(graph)}
        for warning in [*warnings_about(list(graph)), *_twins_in_other_orders(graph)]:
            self._warn(warning)
        if not self._aliases.is_sound:
            self._warn(f"Warning: a copy of the aliases in {self.prefix} is missing or damaged. It is written again.")
            with contextlib.suppress(OSError):  # A store may be read-only.
                self._aliases.write(self._store)
        self._settler.settle(graph)
        graph.follow_rebuilds()
        return pinned

    def _build(self, graph: Graph) -> Scheduler:
        nodes = [node for node in graph if node.must_build]
        leases = Leases(self._store, self._lease_seconds, self._backend._has_remote_workers)
        with leases, display(nodes, self._progress, self._warned) as shown:
            for node in graph:
                keep_up(node, leases)
            scheduler = Scheduler(nodes, self._backend, leases, shown, self._on_stale)
            scheduler.run()
            for node in nodes if scheduler.failures else ():
                node.must_build &= not node.only_if_stale  # It is still there, as its input was not replaced.
            built = set(scheduler.built)
            for node in graph if built else ():
                if node not in built:  # Its inputs may have been built again, and have come out the same.
                    keep_up(node, leases)
        if scheduler.built or scheduler.failures:
            graph.values.ignore_what_steps_changed()
        for module in {module for node in scheduler.built for module in node.code.modules}:
            if module.is_edited():
                self._warn(f"Warning: {module.path} was edited while steps that use it ran. They may now be stale.")
        return scheduler

    def _graph(self, steps: Iterable[ArtifactStep[Any]]) -> Graph:
        self._sources.refresh()
        return Graph(steps, self._store, self._aliases, self._sources)

    def _refuse_if_files_were_reloaded(self, graph: Graph) -> None:
        """The rounds of one program must not mix two versions of a user's class."""
        for module in {module for node in graph for module in node.code.modules if split_name(module.name)[0]}:
            first = self._files_run.setdefault(module.path, module)
            if first.source != module.source and first.digest != module.digest:
                raise StepError(
                    f"{module.path} was edited after this run began, and its results would mix the two versions. "
                    "Run the command again. In Python, make a new StepRunner."
                )

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_storage_error(error):
                raise StepError(f"Cannot use the store {self.prefix} or an input: {describe(error)}") from safe_cause(
                    error
                )
            raise

    def _pin_adopted(self, graph: Graph) -> list[Node]:
        """Pins the outside data that is new, before anything runs."""
        for node in graph:
            if self._progress and (size := bytes_to_pin(node)) > _WORTH_A_WORD:
                self._warn(f"Reading {size / 2**30:,.1f} GiB of {node.path} once, to pin it as {node.step}.")
            graph.pin(node)
            if node in graph.unsaved_pins:
                save_pins(node)
        new = [node for node in graph if node.is_adopted and node.must_build]
        for node in new:
            node.must_build = False
        return new

    def _claim(self, graph: Graph) -> None:
        with contextlib.suppress(OSError):  # A store may be read-only.
            claim(self._store, self._owner, (node.key for node in graph), self._warn)

    def _warn(self, text: str) -> None:
        if (text := without_secrets(text)) not in self._warned:
            self._warned.add(text)
            print(text, file=sys.stderr, flush=True)


def _twins_in_other_orders(graph: Graph) -> Iterator[str]:
    if entries := [node.entry("cached", reasons) for node in graph if (reasons := reordered_in_twins(node))]:
        heading = "Warning: the order of a dict's keys does not count, so each of these is built only once:"
        yield f"{by_cause(heading, entries)}\nWhere the order matters, use an OrderedDict."


def _summary(graph: Graph, built: dict[Node, list[str]], failures: dict[Node, Failure]) -> Summary:
    served = {node: entry for node, entry in graph.entries().items() if not node.must_build}
    return Summary(
        built=tuple(node.entry("build", reasons) for node, reasons in built.items()),
        cached=tuple(entry for node, entry in served.items() if node not in built and node.has_result),
        stale=tuple(entry for entry in served.values() if entry.state == "stale"),
        failed=tuple(failures.values()),
        blocked=tuple(node.entry("build", node.reasons) for node in graph if node.must_build and node not in failures),
    )


def _with_notes(entry: Entry, node: Node) -> Entry:
    if entry.state == "build" or node.record is None:
        return entry
    upgrades = [
        f"note: built with {name} {version}, and {installed} is installed"
        for name, version in node.record.libraries.items()
        if (installed := library_version(name)) not in (version, None)
    ]
    return dataclasses.replace(entry, reasons=(*entry.reasons, *notes(node), *upgrades))
