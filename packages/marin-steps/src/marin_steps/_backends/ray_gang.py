"""The Ray actors that run one step, one on each of its hosts."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from marin_steps._backends.checkout import Checkout
from marin_steps._backends.ray_executor import ClusterExecutor
from marin_steps._backends.ray_placement import Cluster, bundle
from marin_steps._display.progress import duration
from marin_steps._engine.backend import Worker
from marin_steps._engine.current import Report, RunningStep, merged
from marin_steps._engine.job import Failed, Interrupted, Job, Lost, Outcome, Produced, execute
from marin_steps._engine.stopping import SAVE_SECONDS, stop_on_sigterm
from marin_steps._errors import StepError, describe
from marin_steps._resources import Resources
from marin_steps._store.logs import capture_process

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 20.0
_SILENCE_SECONDS = 90.0  # By default, Ray gives a silent node up within this time.
_START_SECONDS = 600.0


class _Host:
    """Lives in the actor. It has a second thread, which answers while the first runs a step."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._step = RunningStep(resources)
        if threading.current_thread() is threading.main_thread():
            stop_on_sigterm()

    def free_address(self) -> str:
        host = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"

    def run(self, checkout: Checkout, packed: bytes, rank: int, coordinator: str | None) -> Outcome:
        executor = functools.partial(ClusterExecutor, checkout)
        self._step = step = RunningStep(self._resources, new_executor=executor, rank=rank, coordinator=coordinator)
        try:
            checkout.enter()
        except StepError as error:
            return Failed(str(error), None)
        # Ray has put streams of its own here, which do not write to descriptors 1 and 2.
        with open(1, "w", 1, closefd=False) as out, contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            return execute(pickle.loads(packed), step, capture_process, stop=lambda: os._exit(1))

    def add_files(self, packed: bytes, produced: Produced) -> Outcome:
        try:
            return dataclasses.replace(produced, files=pickle.loads(packed).manifest())
        except Exception as error:
            return Failed(describe(error))

    def report(self) -> Report:
        return self._step._report()

    def ask_to_stop(self) -> bool:
        return self._step._ask_to_stop()


class Gang(Worker):
    def __init__(
        self, resources: Resources, env: dict[str, str], wait_seconds: float, make_room: Callable[[], None]
    ) -> None:
        super().__init__(resources)
        self._env, self._wait_seconds, self._make_room = env, wait_seconds, make_room
        self._group: Any = None
        self._hosts: list[Any] = []
        self._is_stopped = self._is_asked_to_stop = False
        self._is_running = False
        self._lock = threading.Lock()

    def run(self, job: Job, report: Callable[[Report], None]) -> Outcome:
        try:
            if not self._hosts and (lack := self._assemble()):
                return Failed(f"{self.resources} needed, but {lack}", None)
            return self._run(pickle.dumps(job), report)
        except RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            return Lost(f"a worker or its node was lost ({': '.join([type(error).__name__, *lines[-1:]])[:300]})")
        finally:
            self._is_running = self._is_asked_to_stop = False

    def has_died(self) -> bool:
        try:
            if self._hosts:
                self._ping(_POLL_SECONDS)
        except RayError as error:
            return not isinstance(error, GetTimeoutError)
        return False

    def ask_to_stop(self) -> None:
        self._is_asked_to_stop = True
        if not self._is_running:
            self.stop()

    def _ping(self, seconds: float) -> Report:
        return merged(ray.get([host.report.remote() for host in self._hosts], timeout=seconds))

    def _assemble(self) -> str | None:
        """Reserves all hosts at once, so that two gangs cannot each hold half of what the other needs."""
        wanted, last_possible, has_warned = self.resources, time.monotonic(), False
        for turn in itertools.count():
            cluster = Cluster(ray.nodes())
            if not (placements := cluster.placements(wanted)):
                if self._is_stopped or time.monotonic() - last_possible > self._wait_seconds:
                    return cluster.lacks(wanted)
                if not has_warned:
                    patience = duration(self._wait_seconds)
                    print(f"Waiting up to {patience} for {wanted}: {cluster.lacks(wanted)}.", file=sys.stderr)
                    has_warned = True
                time.sleep(_POLL_SECONDS)
                continue
            last_possible = time.monotonic()
            selectors = placements[turn % len(placements)][0]
            with self._lock:
                if self._is_stopped:
                    return "the run was cancelled"
                self._group = group = placement_group(
                    [{name: float(amount) for name, amount in bundle(wanted).items()}] * wanted.hosts,
                    strategy="STRICT_SPREAD",
                    bundle_label_selector=selectors if any(selectors) else None,
                )
            if group.wait(5 if len(placements) == 1 else 2):
                break
            remove_placement_group(group)
            if turn >= len(placements) - 1:
                self._make_room()  # Idle workers keep their share of the cluster.
        with self._lock:
            if self._is_stopped:
                return "the run was cancelled"
            self._hosts = [self._start_host(rank) for rank in range(wanted.hosts)]
        return None

    def _start_host(self, rank: int) -> Any:
        options: dict[str, Any] = {
            "num_cpus": self.resources.cpus,
            "num_gpus": self.resources.gpus,
            "resources": {"TPU": self.resources.tpu_chips} if self.resources.tpu_chips else None,
            "runtime_env": {"env_vars": self._env} if self._env else None,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, rank),
            "max_concurrency": 2,
        }
        return ray.remote(_Host).options(**options).remote(self.resources)

    def _run(self, packed: bytes, report: Callable[[Report], None]) -> Outcome:
        hosts, first = self._hosts, self._hosts[0]
        self._ping(_START_SECONDS)  # No rank starts before all are up.
        checkout = Checkout.here(self.modules.values())
        coordinator = ray.get(first.free_address.remote()) if len(hosts) > 1 else None
        self._is_running = True
        calls = [host.run.remote(checkout, packed, rank, coordinator) for rank, host in enumerate(hosts)]
        if unfinished := self._watch(calls, report):
            return unfinished
        result: Outcome = ray.get(calls[0])
        return result if len(hosts) == 1 else ray.get(first.add_files.remote(packed, result))

    def _watch(self, pending: list[Any], report: Callable[[Report], None]) -> Lost | Failed | None:
        """Passes reports on until every rank has ended, or one has ended badly."""
        asked = [host.report.remote() for host in self._hosts]
        while pending:
            finished, pending = ray.wait(pending, timeout=_POLL_SECONDS)
            outcomes = ray.get(finished)
            if not ray.wait(asked, num_returns=len(asked), timeout=0)[1]:
                report(latest := merged(ray.get(asked)))
                self._is_asked_to_stop |= latest.is_stopping
                asked = [host.report.remote() for host in self._hosts]
            for outcome in outcomes:
                if isinstance(outcome, Failed):
                    outcome = self._blame(outcome)
                if isinstance(outcome, Interrupted):
                    self._wind_down(pending)
                if isinstance(outcome, Lost | Failed):
                    self._report_last(report)
                    return outcome
            if self._is_asked_to_stop and pending:
                self._wind_down(pending)
                self._report_last(report)
                return Interrupted()
        self._report_last(report)
        return None

    def _wind_down(self, pending: list[Any]) -> None:
        """If one rank must stop then all must, and they are given the time if any of them will use it."""
        will_stop = ray.get([host.ask_to_stop.remote() for host in self._hosts], timeout=SAVE_SECONDS)
        if any(will_stop) and pending:
            ray.wait(pending, num_returns=len(pending), timeout=SAVE_SECONDS)

    def _report_last(self, report: Callable[[Report], None]) -> None:
        with contextlib.suppress(RayError):
            report(self._ping(_POLL_SECONDS))

    def _blame(self, failed: Failed) -> Failed | Interrupted:
        """A rank also fails when its peer dies or stops. The error is the step's own only if all hosts are well."""
        if len(self._hosts) == 1 or failed.rank is None:
            return failed
        with contextlib.suppress(GetTimeoutError):  # A host that holds the GIL is slow to answer, but there.
            if self._ping(_SILENCE_SECONDS).is_stopping:
                return Interrupted()
        return dataclasses.replace(failed, message=f"on rank {failed.rank}: {failed.message}")

    def stop(self) -> None:
        with self._lock:
            if self._is_stopped or not ray.is_initialized():
                return
            self._is_stopped = True
        for host in self._hosts:
            ray.kill(host)
        deadline = time.monotonic() + _ANSWER_SECONDS
        for host in self._hosts:  # Killing is only a request, so wait until each no longer answers.
            with contextlib.suppress(RayError):
                while time.monotonic() < deadline:
                    ray.get(host.report.remote(), timeout=_ANSWER_SECONDS)
        if self._group is not None:
            remove_placement_group(self._group)
