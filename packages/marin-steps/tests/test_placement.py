"""Placing steps on clusters that no test can have: these nodes are as `ray.nodes()` describes TPU and GPU hosts."""

import pytest
from marin_steps import Resources
from marin_steps._backends.ray_placement import GPU_TYPE, PLACE_IN_SLICE, SLICE, SLICE_TYPE, Cluster

V4_16 = Resources(tpu_chips=4, hosts=2, accelerator="v4-16")


def node(name, labels=None, alive=True, **resources):
    return {"NodeID": name, "Alive": alive, "Labels": labels or {}, "Resources": {"CPU": 8.0, **resources}}


def tpu_slice(name, kind, hosts):
    labels = [{SLICE: name, SLICE_TYPE: kind, PLACE_IN_SLICE: str(place)} for place in range(hosts)]
    return [node(f"{name}{place}", each, TPU=4.0) for place, each in enumerate(labels)]


def test_a_tpu_step_takes_one_whole_slice_with_rank_i_on_host_i():
    cluster = Cluster([node("head"), *tpu_slice("big", "v4-32", 4), *reversed(tpu_slice("small", "v4-16", 2))])
    ((selectors, _),) = cluster.placements(V4_16)
    assert selectors == [{SLICE: "small", PLACE_IN_SLICE: "0"}, {SLICE: "small", PLACE_IN_SLICE: "1"}]
    assert cluster.holds([V4_16, Resources(tpu_chips=4, hosts=4), Resources(cpus=8)])
    assert not cluster.holds([V4_16, V4_16])


def test_halves_of_two_slices_are_not_a_slice():
    nodes = [*tpu_slice("a", "v4-16", 2), *tpu_slice("b", "v4-16", 2)]
    nodes[1]["Alive"] = nodes[2]["Alive"] = False
    assert Cluster(nodes).lacks(V4_16) == (
        "the cluster has 2 nodes with 8 CPU, 4 TPU (v4-16), and a TPU step takes all the hosts of one slice"
    )


def test_a_cluster_is_described_alike_in_any_order_of_its_nodes():
    nodes = [node("a", GPU=2.0), node("b")]
    expected = "the cluster has 1 node with 8 CPU; 1 node with 8 CPU, 2 GPU"
    assert [Cluster(each).lacks(Resources(gpus=3)) for each in (nodes, nodes[::-1])] == [expected, expected]


@pytest.mark.parametrize(
    ("steps", "fit"),
    [
        ([Resources(gpus=2, hosts=2)], True),
        ([Resources(gpus=3)], False),
        ([Resources(gpus=1, accelerator="H100")] * 2, True),
        ([Resources(gpus=1, accelerator="H100")] * 3, False),
        ([Resources(cpus=5)] * 3, False),
        ([Resources(hosts=3)], False),
    ],
)
def test_steps_fit_node_by_node(steps, fit):
    cluster = Cluster([node("a", {GPU_TYPE: "H100"}, GPU=2.0), node("b", {GPU_TYPE: "L4"}, GPU=2.0)])
    assert cluster.holds(steps) == fit
