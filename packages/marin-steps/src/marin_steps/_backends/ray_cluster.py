"""Workers on a Ray cluster. Ray itself is imported only when a step must run."""

import contextlib
import importlib.util
import logging
import os
import re
import socket
from collections.abc import Iterable
from typing import Any

from marin_steps._backends.ray_placement import Cluster
from marin_steps._engine.backend import Environment, Worker, WorkerPool, variables
from marin_steps._errors import StepError, describe
from marin_steps._planning.graph import Node
from marin_steps._resources import Resources


class Ray(WorkerPool):
    """Runs steps on the Ray cluster at `address` ("auto" finds a running one), or else on a local one of its own.

    `env` is set in every worker. A step whose worker or node is lost is tried again up to `retries` times, and waits
    up to `wait_seconds` for the cluster to have its hardware again.
    """

    _has_remote_workers = True

    def __init__(
        self,
        address: str | None = None,
        env: Environment = None,
        *,
        retries: int = 5,
        wait_seconds: float = 1800.0,
    ) -> None:
        super().__init__(retries)
        if importlib.util.find_spec("ray") is None:
            raise StepError('The Ray backend needs the ray extra: pip install "./packages/marin-steps[ray]"')
        self._address, self._env, self._wait_seconds = address, env, wait_seconds
        self._connection = contextlib.ExitStack()
        self._cluster = Cluster([])

    def close(self) -> None:
        with self._connection:
            super().close()

    def _connect(self) -> Any:
        import ray

        if not ray.is_initialized():
            options: dict[str, Any] = {"address": self._address}
            if self._address is None:
                os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
                options = {"address": "local", "include_dashboard": False}
            try:
                _knock(self._address)
                ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:
                raise StepError(f"Cannot use Ray at {self._address or 'this machine'}: {describe(error)}") from error
            self._connection.callback(ray.shutdown)
        return ray

    def _lacks(self, resources: Resources) -> str | None:
        self._cluster = Cluster(self._connect().nodes())
        return self._cluster.lacks(resources)

    def _choose(self, ready: Iterable[Node]) -> Node | None:
        self._cluster = Cluster(self._connect().nodes())
        return super()._choose(ready)

    def _has_room(self, resources: Resources, beside: list[Worker]) -> bool:
        return self._cluster.holds([resources, *(worker.resources for worker in beside)])

    def _spawn(self, resources: Resources) -> Worker:
        from marin_steps._backends.ray_gang import Gang

        return Gang(resources, variables(self._env, resources), self._wait_seconds, make_room=self._retire_idle)

    def _retire_idle(self) -> None:
        with self._lock:
            self._retire(self._idle())


def _knock(address: str | None) -> None:
    """Ray itself tries a mistyped address for many minutes."""
    if match := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address or ""):
        socket.create_connection((match[1], int(match[2])), timeout=20).close()
