"""`current_step().executor()` on Ray."""

import functools
import itertools
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from marin_steps._backends.checkout import Checkout
from marin_steps._backends.ray_placement import Cluster

P = ParamSpec("P")
T = TypeVar("T")

_enter_once = functools.cache(Checkout.enter)


def _call(checkout: Checkout, packed: bytes) -> Any:
    _enter_once(checkout)
    function, args, kwargs = cloudpickle.loads(packed)
    # Ray's own copy of cloudpickle would make a second class of each that was defined in a script.
    return cloudpickle.dumps(function(*args, **kwargs))


class ClusterExecutor(ThreadPoolExecutor):
    """Keeps one task in flight for each CPU of each node. Ray runs a task again if its worker or node is lost.

    The tasks reserve no CPU. If they did, steps that hold every CPU would wait for their own tasks for ever.
    """

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        nodes = [[node["NodeID"]] * int(node["Resources"].get("CPU", 0)) for node in Cluster(ray.nodes()).nodes]
        self._slots: queue.SimpleQueue[str] = queue.SimpleQueue()
        for node in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*nodes))):
            self._slots.put(node)
        self._task = ray.remote(_call)
        super().__init__(self._slots.qsize())

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(self._run, cloudpickle.dumps((fn, args, kwargs)))

    def _run(self, packed: bytes) -> Any:
        node = self._slots.get()
        try:
            there = NodeAffinitySchedulingStrategy(node, soft=True)
            no_gpu = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
            task = self._task.options(num_cpus=0, scheduling_strategy=there, runtime_env=no_gpu)
            call = task.remote(self._checkout, packed)
            return cloudpickle.loads(ray.get(call))
        except RayTaskError as error:
            raise error.cause from error
        finally:
            self._slots.put(node)
