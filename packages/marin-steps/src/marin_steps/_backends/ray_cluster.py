"""Workers on a Ray cluster. Ray itself is imported only when a step must run."""

import contextlib
import importlib.util
import logging
import os
import re
import signal
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from marin_steps._backends.ray_placement import Cluster
from marin_steps._engine.backend import Environment, Worker, WorkerPool, variables
from marin_steps._errors import StepError, describe
from marin_steps._identity.step import ArtifactStep
from marin_steps._planning.graph import Node
from marin_steps._resources import Resources

if TYPE_CHECKING:
    from marin_steps._backends.ray_gang import Gang

_MOST_REQUESTS = 8  # Steps of one shape that wait for an autoscaler at a time.


class Ray(WorkerPool):
    """Runs steps on the Ray cluster at `address` ("auto" finds a running one), or else on a local one of its own.

    `env` is set in every worker, and may be a function of the step's resources. A step whose worker or node is lost is
    tried again up to `retries` times. A step waits up to `wait_seconds` for hardware that the cluster does not have.
    That it lacks some at the start is an error, unless it is `autoscaling`, which by default is found out from Ray.
    """

    _has_remote_workers = True

    def __init__(
        self,
        address: str | None = None,
        env: Environment = None,
        *,
        retries: int = 5,
        wait_seconds: float = 1800.0,
        autoscaling: bool | None = None,
    ) -> None:
        super().__init__(retries)
        if importlib.util.find_spec("ray") is None:
            raise StepError('The Ray backend needs the ray extra: pip install "./packages/marin-steps[ray]"')
        self._address, self._env, self._wait_seconds = address, env, wait_seconds
        self._can_scale = autoscaling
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
                from marin_steps._backends.ray_local import private_cluster

                options = self._connection.enter_context(private_cluster())
            if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
                # Under `uv run` Ray would upload the working folder, data and all, and give each worker a new
                # environment without the extras. It has read the variable already, on import.
                ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
            on_sigterm = signal.getsignal(signal.SIGTERM)
            try:
                _knock(self._address)
                ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:
                self._connection.close()
                raise StepError(f"Cannot use Ray at {self._address or 'this machine'}: {describe(error)}") from error
            self._connection.callback(ray.shutdown)
            if on_sigterm not in (None, signal.getsignal(signal.SIGTERM)):  # Ray replaces the program's handler.
                signal.signal(signal.SIGTERM, on_sigterm)
        if self._can_scale is None:
            self._can_scale = _has_autoscaler(ray)
        return ray

    def _lacks(self, resources: Resources) -> str | None:
        self._cluster = Cluster(self._connect().nodes())
        return None if self._can_scale else self._cluster.lacks(resources)

    def _choose(self, ready: Iterable[Node]) -> Node | None:
        self._cluster = Cluster(self._connect().nodes())
        node = super()._choose(ready)
        if node is None and self._can_scale:
            self._make_room()  # They would keep rented machines up.
        return node

    def _has_room(self, resources: Resources, beside: list[Worker]) -> bool:
        gangs = cast("list[Gang]", beside)
        placed = [gang.resources for gang in gangs if gang.has_hardware]
        waiting = [resources for gang in gangs if not gang.has_hardware and gang.resources == resources]
        if self._can_scale:
            return len(waiting) < _MOST_REQUESTS or self._cluster.holds([resources, *placed, *waiting])
        return self._cluster.holds([resources, *(gang.resources for gang in gangs)])

    def _spawn(self, step: ArtifactStep[Any]) -> Worker:
        from marin_steps._backends.ray_gang import Gang
        from marin_steps._backends.ray_reservation import Reservation

        reservation = Reservation(step.resources, bool(self._can_scale), self._wait_seconds, self._make_room)
        return Gang(step.resources, variables(self._env, step.resources), reservation)

    def _make_room(self) -> bool:
        with self._lock:
            self._retire(self._idle())
            return any(gang.has_hardware for gang in cast("list[Gang]", self._workers))


def _has_autoscaler(ray: Any) -> bool:
    """Nodes have the name of a type only if an autoscaler manages them. Ray's first autoscaler leaves no such mark."""
    with contextlib.suppress(Exception):  # Ray does not promise to keep this call.
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
        return any(node.ray_node_type_name for node in state.node_states)
    return False


def _knock(address: str | None) -> None:
    """Ray itself tries a mistyped address for many minutes."""
    if match := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address or ""):
        socket.create_connection((match[1], int(match[2])), timeout=20).close()
