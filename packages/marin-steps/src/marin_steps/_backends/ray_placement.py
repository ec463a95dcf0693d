"""Which nodes of a Ray cluster can hold a step. This is arithmetic on `ray.nodes()`, and needs no Ray."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from marin_steps._backends.tpu import PLACE_IN_SLICE, SLICE, SLICE_TYPE, head_resource
from marin_steps._resources import ROUNDING, Resources

GPU_TYPE = "ray.io/accelerator-type"  # Ray gives this label to each node with a GPU.

RayNode: TypeAlias = Mapping[str, Any]
Selectors: TypeAlias = list[dict[str, str]]  # The labels that the node of each rank must have.


def bundle(resources: Resources) -> dict[str, float]:
    amounts = {"CPU": resources.cpus, "GPU": resources.gpus, "TPU": resources.tpu_chips}
    return {name: float(amount) for name, amount in amounts.items() if amount}


def takes_slice(resources: Resources) -> bool:
    return bool(resources.tpu_chips and (resources.hosts > 1 or resources.accelerator))


def kind_selector(resources: Resources) -> dict[str, str]:
    return {GPU_TYPE: resources.accelerator} if resources.accelerator else {}


class Cluster:
    def __init__(self, nodes: Iterable[RayNode]) -> None:
        self.nodes = [node for node in nodes if node["Alive"]]

    def placements(self, resources: Resources) -> list[tuple[Selectors, list[RayNode]]]:
        """Each way to place a step on an idle cluster, with the nodes that it may use."""
        fitting = [node for node in self.nodes if _covers(node["Resources"], bundle(resources))]
        if takes_slice(resources):
            return self._slices(resources, {node["NodeID"] for node in fitting})
        selector = kind_selector(resources)
        fitting = [node for node in fitting if selector.items() <= node["Labels"].items()]
        return [([selector] * resources.hosts, fitting)] if len(fitting) >= resources.hosts else []

    def _slices(self, resources: Resources, fitting: set[str]) -> list[tuple[Selectors, list[RayNode]]]:
        """A TPU step takes one whole slice, since only a slice's own hosts are wired together. Rank i is host i."""
        slices: defaultdict[str, list[RayNode]] = defaultdict(list)
        for node in self.nodes:
            if SLICE in node["Labels"] and resources.accelerator in (None, node["Labels"].get(SLICE_TYPE)):
                slices[node["Labels"][SLICE]].append(node)
        places = [str(rank) for rank in range(resources.hosts)]
        return [
            ([{SLICE: name, PLACE_IN_SLICE: place} for place in places], nodes)
            for name, nodes in sorted(slices.items())
            if Counter(node["Labels"].get(PLACE_IN_SLICE) for node in nodes) == Counter(places)
            and all(node["NodeID"] in fitting for node in nodes)
        ]

    def has_slice_heads(self, slice_type: str) -> bool:
        return any(head_resource(slice_type) in node["Resources"] for node in self.nodes)

    def slice_of(self, node_id: str) -> str | None:
        return next((node["Labels"].get(SLICE) for node in self.nodes if node["NodeID"] == node_id), None)

    def lacks(self, resources: Resources) -> str | None:
        if self.placements(resources):
            return None
        kinds = Counter(sorted(map(_describe, self.nodes)))
        listing = "; ".join(f"{count} node{'s' * (count > 1)} with {kind}" for kind, count in kinds.items())
        rule = ", and a TPU step takes all the hosts of one slice" if resources.tpu_chips else ""
        others = {node["Labels"].get(SLICE_TYPE) for node in self.nodes} - {None, resources.accelerator}
        if resources.tpu_chips and resources.accelerator and others:
            rule += f". To use what is there, ask for {' or '.join(sorted(others))} in place of {resources.accelerator}"
        return f"the cluster has {listing or 'no nodes'}{rule}"

    def holds(self, steps: Iterable[Resources]) -> bool:
        """Whether these steps fit at once, placing the largest first. Ray has the last word."""
        free: dict[str, Counter[str]] = {node["NodeID"]: Counter(node["Resources"]) for node in self.nodes}
        shapes = Counter(steps)
        for resources in sorted(shapes, key=lambda r: (r.tpu_chips, r.gpus, r.hosts, r.cpus), reverse=True):
            wanted, left = bundle(resources), shapes[resources]
            for _, nodes in self.placements(resources):
                rooms = [free[node["NodeID"]] for node in nodes]
                while left and len(rooms := [room for room in rooms if _covers(room, wanted)]) >= resources.hosts:
                    for room in sorted(rooms, key=lambda room: -room["CPU"])[: resources.hosts]:
                        room.subtract(wanted)
                    left -= 1
            if left:
                return False
        return True


def _covers(available: Mapping[str, float], wanted: Mapping[str, float]) -> bool:
    return all(available.get(name, 0) >= amount - ROUNDING for name, amount in wanted.items())


def _describe(node: RayNode) -> str:
    amounts = [f"{node['Resources'][name]:g} {name}" for name in ("CPU", "GPU", "TPU") if node["Resources"].get(name)]
    kind = node["Labels"].get(SLICE_TYPE) or node["Labels"].get(GPU_TYPE)
    return (", ".join(amounts) or "no CPU") + (f" ({kind})" if kind else "")
