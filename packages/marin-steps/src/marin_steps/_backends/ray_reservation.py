"""Asking a Ray cluster for a step's hardware. A request that has to wait stays pending, which an autoscaler sees."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from marin_steps._backends import tpu
from marin_steps._backends.ray_placement import Cluster, Selectors, bundle, kind_selector, takes_slice
from marin_steps._display.progress import duration
from marin_steps._errors import StepError
from marin_steps._report import Report
from marin_steps._resources import Resources

_POLL_SECONDS = 1.0
_PATIENT_SECONDS = 4.0
_JOIN_SECONDS = 120.0  # For a slice's other hosts to follow its first.


class Reservation:
    """All hosts are reserved at once, so that two steps cannot each hold half of what the other needs.

    `make_room` ends the runner's idle workers, and says whether busy ones still hold hardware.
    """

    def __init__(self, wanted: Resources, can_scale: bool, wait_seconds: float, make_room: Callable[[], bool]) -> None:
        self._wanted, self._can_scale, self._wait_seconds, self._make_room = wanted, can_scale, wait_seconds, make_room
        self._groups: list[Any] = []
        self._is_released = False
        self._lock = threading.Lock()
        self._began = self._last_possible = time.monotonic()
        self._report: Callable[[Report], None] = lambda _: None

    def take(self, report: Callable[[Report], None]) -> Any:
        """The placement group, with a bundle for each rank. Raises if the hardware stays away."""
        wanted, self._report = self._wanted, report
        if not takes_slice(wanted):
            group = self._ask([kind_selector(wanted)] * wanted.hosts)
            while not self._is_granted(group):
                self._look()
            return group
        has_head = wanted.accelerator and (self._can_scale or Cluster(ray.nodes()).has_slice_heads(wanted.accelerator))
        return self._take_by_head() if has_head else self._take_in_turn()

    def _take_by_head(self) -> Any:
        """The head of a slice that lacks a host is kept until another is found, so that it is not drawn again."""
        heads: dict[Any, str | None] = {}
        last_granted = -_JOIN_SECONDS - 1
        group = chosen = None
        while group is None or not self._is_granted(group):
            cluster = self._look()
            for head, name in heads.items():
                if name is None and (node := placement_group_table(head)["bundles_to_node_id"].get(0)):
                    heads[head], last_granted = cluster.slice_of(node), time.monotonic()
            whole = {selectors[0][tpu.SLICE]: selectors for selectors, _ in cluster.placements(self._wanted)}
            if group is not None and chosen not in whole:
                self._drop(group)
                group = None
            if group is None and (chosen := next((name for name in heads.values() if name in whole), None)):
                group = self._ask(whole[chosen])
            elif group is None:
                if all(heads.values()) and (not heads or time.monotonic() > last_granted + _JOIN_SECONDS):
                    heads[self._new_group([{tpu.head_resource(self._wanted.accelerator or ""): 1.0}])] = None
                time.sleep(_POLL_SECONDS)
        for head, name in heads.items():
            if name != chosen:
                self._drop(head)
        return group

    def _take_in_turn(self) -> Any:
        turn = 0
        while True:
            if not (placements := self._look().placements(self._wanted)):
                time.sleep(_POLL_SECONDS)
            elif self._is_granted(group := self._ask(placements[turn % len(placements)][0])):
                return group
            else:
                self._drop(group)
                turn += 1

    def _is_granted(self, group: Any) -> bool:
        with contextlib.suppress(Exception):  # It was removed meanwhile, which the next look finds.
            return bool(group.wait(2 * _POLL_SECONDS))
        return False

    def _look(self) -> Cluster:
        """The cluster now. Raises if there is no more point in waiting."""
        cluster, now = Cluster(ray.nodes()), time.monotonic()
        if self._is_released:
            raise StepError("the run was cancelled")
        others_hold_some = now > self._began + _PATIENT_SECONDS and self._make_room()
        lack = cluster.lacks(self._wanted)
        # An autoscaler that is at its quota can bring this step's machines only when others have been given back.
        if lack is None or (self._can_scale and others_hold_some):
            self._last_possible = now
            self._report(Report(note="waiting for hardware"))
        elif now - self._last_possible > self._wait_seconds:
            raise StepError(f"{self._wanted} needed, but {lack}")
        else:
            notice = f"Waiting up to {duration(self._wait_seconds)} for {self._wanted}: {lack}."
            self._report(Report(note="waiting for hardware", said=(notice,)))
        return cluster

    def _ask(self, selectors: Selectors) -> Any:
        bundles = [bundle(self._wanted)] * self._wanted.hosts
        return self._new_group(bundles, bundle_label_selector=selectors if any(selectors) else None)

    def _new_group(self, bundles: list[dict[str, float]], **options: Any) -> Any:
        with self._lock:
            if self._is_released:
                raise StepError("the run was cancelled")
            self._groups.append(placement_group(bundles, strategy="STRICT_SPREAD", **options))
            return self._groups[-1]

    def _drop(self, group: Any) -> None:
        with self._lock:
            if group in self._groups:
                self._groups.remove(group)
                remove_placement_group(group)

    def release(self) -> None:
        with self._lock:
            self._is_released = True
        for group in self._groups.copy():
            self._drop(group)
