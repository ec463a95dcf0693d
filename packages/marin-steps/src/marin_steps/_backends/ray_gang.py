"""The Ray actors that run one step, one on each of its hosts."""

import contextlib
import dataclasses
import math
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from marin_steps._backends.checkout import Checkout
from marin_steps._backends.ray_host import Host
from marin_steps._backends.ray_reservation import Reservation
from marin_steps._engine.backend import Worker
from marin_steps._engine.job import Failed, Interrupted, Job, Lost, Outcome
from marin_steps._engine.stopping import SAVE_SECONDS
from marin_steps._errors import StepError
from marin_steps._report import Report, merged
from marin_steps._resources import Resources

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 20.0
_SILENCE_SECONDS = 90.0  # By default, Ray gives a silent node up within this time.
_START_SECONDS = 600.0


class Gang(Worker):
    def __init__(self, resources: Resources, env: dict[str, str], reservation: Reservation) -> None:
        super().__init__(resources)
        self.is_reusable = resources.hosts == 1  # A process can join others through jax.distributed only once.
        self._env, self._reservation = env, reservation
        self._hosts: list[Any] = []
        self._is_running = self._is_asked_to_stop = self._is_stopped = False
        self._lock = threading.Lock()

    @property
    def has_hardware(self) -> bool:
        return bool(self._hosts)

    def run(self, job: Job, report: Callable[[Report], None]) -> Outcome:
        try:
            if not self._hosts:
                self._assemble(self._reservation.take(report))
            return self._run(pickle.dumps(job), report)
        except StepError as error:
            return Failed(str(error), None)
        except RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            return Lost(f"a worker or its node was lost ({': '.join([type(error).__name__, *lines[-1:]])[:300]})")
        finally:
            self._is_running = False

    def has_died(self) -> bool:
        try:
            self._ping(_POLL_SECONDS)
        except RayError as error:
            return not isinstance(error, GetTimeoutError)
        return False

    def ask_to_stop(self) -> None:
        self._is_asked_to_stop, self.is_reusable = True, False
        if not self._is_running:
            self.stop()

    def _ping(self, seconds: float) -> Report:
        return merged(ray.get([host.report.remote() for host in self._hosts], timeout=seconds))

    def _assemble(self, group: Any) -> None:
        options: dict[str, Any] = {
            "num_cpus": self.resources.cpus,
            "num_gpus": self.resources.gpus,
            "resources": {"TPU": self.resources.tpu_chips} if self.resources.tpu_chips else None,
            "runtime_env": {"env_vars": self._env} if self._env else None,
            "max_concurrency": 2,
        }
        places = [PlacementGroupSchedulingStrategy(group, rank) for rank in range(self.resources.hosts)]
        with self._lock:
            if self._is_stopped:
                raise StepError("the run was cancelled")
            actor = ray.remote(Host)
            self._hosts = [actor.options(**options, scheduling_strategy=at).remote(self.resources) for at in places]

    def _run(self, packed: bytes, report: Callable[[Report], None]) -> Outcome:
        hosts, first = self._hosts, self._hosts[0]
        # No rank starts before all are up.
        ray.get([host.forget_step.remote() for host in hosts], timeout=_START_SECONDS)
        checkout = Checkout.here(self.modules.values())
        coordinator = ray.get(first.free_address.remote()) if len(hosts) > 1 else None
        self._is_running = True
        calls = [host.run.remote(checkout, packed, rank, coordinator) for rank, host in enumerate(hosts)]
        unfinished = self._watch(calls, report)
        with contextlib.suppress(RayError):
            report(self._ping(_POLL_SECONDS))
        if unfinished:
            return unfinished
        result: Outcome = ray.get(calls[0])
        return result if len(hosts) == 1 else ray.get(first.add_files.remote(packed, result))

    def _watch(self, pending: list[Any], report: Callable[[Report], None]) -> Lost | Failed | None:
        """Passes reports on until every rank has ended, or one has ended badly."""
        asked = [host.report.remote() for host in self._hosts]
        interrupted, deadline = None, math.inf
        while pending:
            finished, pending = ray.wait(pending, timeout=_POLL_SECONDS / 2)
            for outcome in map(self._blame, ray.get(finished)):
                if isinstance(outcome, Interrupted):
                    interrupted, self._is_asked_to_stop = outcome, True
                elif isinstance(outcome, Lost | Failed):
                    return outcome
            if not ray.wait(asked, num_returns=len(asked), timeout=0)[1]:
                report(latest := merged(ray.get(asked)))
                self._is_asked_to_stop |= latest.is_stopping  # If one rank must stop then all must.
                asked = [host.report.remote() for host in self._hosts]
            if pending and self._is_asked_to_stop and deadline == math.inf:
                deadline = time.monotonic() + SAVE_SECONDS
                if not any(ray.get([host.ask_to_stop.remote() for host in self._hosts], timeout=SAVE_SECONDS)):
                    return Interrupted()
            if pending and time.monotonic() > deadline:
                return Interrupted()
        return interrupted

    def _blame(self, outcome: Outcome) -> Outcome:
        """A rank also fails when its peer dies or stops. The error is the step's own only if all hosts are well."""
        if len(self._hosts) == 1 or not isinstance(outcome, Failed) or outcome.rank is None:
            return outcome
        with contextlib.suppress(GetTimeoutError):  # A host that holds the GIL is slow to answer, but there.
            if self._ping(_SILENCE_SECONDS).is_stopping:
                return Interrupted()
        return dataclasses.replace(outcome, message=f"on rank {outcome.rank}: {outcome.message}")

    def stop(self) -> None:
        with self._lock:
            if self._is_stopped or not ray.is_initialized():
                return
            self._is_stopped = True
        for host in reversed(self._hosts):  # JAX aborts when its coordinator goes first.
            ray.kill(host)
        deadline = time.monotonic() + _ANSWER_SECONDS
        for host in self._hosts:  # Killing is only a request, so wait until each no longer answers.
            with contextlib.suppress(RayError):
                while time.monotonic() < deadline:
                    ray.get(host.report.remote(), timeout=_ANSWER_SECONDS)
        self._reservation.release()
