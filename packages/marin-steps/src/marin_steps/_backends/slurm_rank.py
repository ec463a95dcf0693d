"""The process that srun starts on each of a step's nodes."""

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from marin_steps._backends.checkout import Checkout
from marin_steps._backends.machine import address_toward, free_address
from marin_steps._backends.slurm_commands import node_address
from marin_steps._backends.slurm_mailbox import Mailbox, Status
from marin_steps._engine.current import RunningStep
from marin_steps._engine.job import Failed, Interrupted, Job, Lost, Outcome, Produced, execute
from marin_steps._engine.stopping import SAVE_SECONDS, stop_on_sigterm
from marin_steps._errors import StepError, describe
from marin_steps._resources import Resources
from marin_steps._store.lease import every
from marin_steps._store.logs import capture_process
from marin_steps._store.records import Store

_POST_SECONDS = 1.5
_LOOK_SECONDS = 0.5
_SILENCE_SECONDS = 90.0  # A network file system may hide a change for a minute.


@dataclass(frozen=True)
class Work:
    job: Job
    resources: Resources
    is_resumable: bool
    checkout: Checkout
    env: dict[str, str]


def serve(prefix: str, key: str, ticket: str, sha256: str) -> NoReturn:
    stop_on_sigterm()
    mailbox = Mailbox(Store(prefix), key, ticket)
    rank, restarts = int(os.environ["SLURM_PROCID"]), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    work: Work = mailbox.work(sha256)
    os.environ.update(work.env)  # srun unsets CUDA_VISIBLE_DEVICES for a job without GPUs, which shows it all of them.
    outcome = _Rank(mailbox, work, rank, restarts).run()
    # Threads that the step left behind must not keep the nodes. A status of 1 makes srun end the other ranks.
    os._exit(0 if isinstance(outcome, Produced) else 1)


class _Rank:
    def __init__(self, mailbox: Mailbox, work: Work, rank: int, restarts: int) -> None:
        self._mailbox, self._work = mailbox, work
        self._step = RunningStep(work.resources, rank=rank)
        self._peers = [each for each in range(work.resources.hosts) if each != rank]
        self._status = Status(rank, restarts, os.environ["SLURMD_NODENAME"])
        self._posted: Status | None = None
        self._lock = threading.Lock()

    def run(self) -> Outcome:
        self._post()
        with every(_POST_SECONDS, self._keep_in_touch):
            outcome = self._execute()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # To die now would end the ranks that still save.
            if self._peers:
                outcome = self._agree(outcome)
            self._post(outcome=outcome)
            if self._peers and isinstance(outcome, Produced | Interrupted):
                self._leave(outcome)
        return outcome

    def _leave(self, outcome: Produced | Interrupted) -> None:
        """Together, and rank 0 last. JAX takes an early exit for a crash, and aborts when its coordinator goes."""
        if isinstance(outcome, Interrupted):
            self._wait(self._peers, _has_ended, SAVE_SECONDS)
        elif self._step.rank > 0:
            self._wait([0], _has_ended)
        self._post(is_leaving=True)
        if self._step.rank == 0:
            self._wait(self._peers, lambda _, status: status.is_leaving, SAVE_SECONDS)
            time.sleep(_LOOK_SECONDS)

    def _execute(self) -> Outcome:
        if self._status.restarts and not self._work.is_resumable:
            return Lost("its job was requeued, and it cannot resume")
        try:
            self._work.checkout.enter()
            self._step.coordinator = self._coordinator() if self._peers else None
        except StepError as error:
            return Failed(str(error), None)
        return execute(self._work.job, self._step, capture_process, stop=lambda: os._exit(1))

    def _coordinator(self) -> str | None:
        if self._step.rank > 0:
            return self._wait([0], lambda _, status: status.coordinator is not None)[0].coordinator
        (peer,) = self._wait([1], lambda *_: True)
        try:
            address = free_address(address_toward(node_address(peer.node)))
        except OSError as error:
            raise StepError(f"node {self._status.node} has no route to {peer.node}: {describe(error)}") from error
        self._post(coordinator=address)
        return address

    def _agree(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Failed) and outcome.rank is not None:
            return self._blame(outcome)
        if not isinstance(outcome, Produced) or self._step.rank > 0:
            return outcome
        if not all(isinstance(status.outcome, Produced) for status in self._wait(self._peers, _has_ended)):
            return Interrupted()
        try:
            return dataclasses.replace(outcome, files=self._work.job.manifest())
        except Exception as error:
            return Failed(describe(error))

    def _blame(self, failed: Failed) -> Outcome:
        """A rank also fails when its peer dies or stops. The error is the step's own only if all hosts are well."""
        beats = {peer: status.beat if (status := self._read(peer)) else 0 for peer in self._peers}
        alive = self._wait(self._peers, lambda peer, status: status.beat >= beats[peer] + 2, _SILENCE_SECONDS)
        if any(status.report.is_stopping for status in alive):
            return Interrupted()
        if len(alive) < len(self._peers):
            return Lost(f"one of its nodes fell silent ({failed.message})")
        return dataclasses.replace(failed, message=f"on rank {failed.rank}: {failed.message}")

    def _keep_in_touch(self) -> None:
        self._post(beat=self._status.beat + bool(self._peers))
        # If one rank must stop then all must. The news goes through rank 0, so that not everybody reads everything.
        for peer in self._peers if self._step.rank == 0 else [0]:
            if (status := self._read(peer)) and status.report.is_stopping:
                self._step._ask_to_stop()

    def _post(self, **changes: Any) -> None:
        with self._lock:
            self._status = dataclasses.replace(self._status, report=self._step._report(), **changes)
            if self._status != self._posted:
                self._mailbox.post(self._status)
                self._posted = self._status

    def _read(self, peer: int) -> Status | None:
        with contextlib.suppress(OSError):  # On a network file system, a file that was just replaced.
            if (status := self._mailbox.status(peer)) and status.restarts == self._status.restarts:
                return status
        return None

    def _wait(
        self, peers: Iterable[int], condition: Callable[[int, Status], bool], seconds: float = float("inf")
    ) -> list[Status]:
        """The statuses of those that met the condition in time."""
        deadline, met = time.monotonic() + seconds, []
        for peer in peers:
            while time.monotonic() < deadline:
                if (status := self._read(peer)) and condition(peer, status):
                    met.append(status)
                    break
                time.sleep(_LOOK_SECONDS)
        return met


def _has_ended(_: int, status: Status) -> bool:
    return status.outcome is not None
