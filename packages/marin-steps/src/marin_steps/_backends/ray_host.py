"""The Ray actor that runs a step on one host."""

import contextlib
import dataclasses
import functools
import os
import pickle
import threading

import ray

from marin_steps._backends import tpu
from marin_steps._backends.checkout import Checkout
from marin_steps._backends.machine import free_address
from marin_steps._backends.ray_executor import ClusterExecutor
from marin_steps._engine.current import RunningStep
from marin_steps._engine.job import Failed, Lost, Outcome, Produced, execute
from marin_steps._engine.stopping import stop_on_sigterm
from marin_steps._errors import StepError, describe
from marin_steps._report import Report
from marin_steps._resources import Resources
from marin_steps._store.logs import capture_process


class Host:
    """It has a second thread, which answers while the first runs a step."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._step = RunningStep(resources)
        if threading.current_thread() is threading.main_thread():
            stop_on_sigterm()
        if resources.tpu_chips == len(chips := tpu.chips()):  # Otherwise some may rightly be another step's.
            tpu.wait_for_release(chips)

    def free_address(self) -> str:
        return free_address(ray.util.get_node_ip_address())

    def run(self, checkout: Checkout, packed: bytes, rank: int, coordinator: str | None) -> Outcome:
        executor = functools.partial(ClusterExecutor, checkout)
        self._step = RunningStep(self._resources, new_executor=executor, rank=rank, coordinator=coordinator)
        try:
            checkout.enter()
        except StepError as error:
            return Failed(str(error), None)
        # Ray has put streams of its own here, which do not write to descriptors 1 and 2.
        with open(1, "w", 1, closefd=False) as out, contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            outcome = execute(pickle.loads(packed), self._step, capture_process, stop=lambda: os._exit(1))
        if isinstance(outcome, Failed) and self._resources.tpu_chips and tpu.is_busy_error(outcome.message):
            return Lost(f"its chips were still in use ({outcome.message})")
        return outcome

    def add_files(self, packed: bytes, produced: Produced) -> Outcome:
        try:
            return dataclasses.replace(produced, files=pickle.loads(packed).manifest())
        except Exception as error:
            return Failed(describe(error))

    def forget_step(self) -> None:
        self._step = RunningStep(self._resources)

    def report(self) -> Report:
        return self._step._report()

    def ask_to_stop(self) -> bool:
        return self._step._ask_to_stop()
