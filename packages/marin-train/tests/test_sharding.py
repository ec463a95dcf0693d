"""Many devices and many hosts give the results of one device."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import optax
import pytest
from marin_train import MeshConfig, ModelConfig, TrainError, check_mesh, init_model, initialize_distributed, train
from marin_train._optim.protocol import BareRule
from marin_train._parallel.sharding import make_mesh
from marin_train._training.plan import make_plan
from marin_train._training.step import abstract_state, abstract_step, initial_state
from one_host import GENTLE
from plain_decoder import assert_close
from toy_data import CONFIG, MODEL, logged, toy_data

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices, which a CPU simulates")
full = pytest.mark.full


def assert_same_log(folder, expected):
    """Clipping hides a gradient that is too large by a constant factor from the losses, but not from its norm."""
    assert logged(folder) == pytest.approx(logged(expected), rel=1e-5)
    assert logged(folder, "grad/norm/total") == pytest.approx(logged(expected, "grad/norm/total"), rel=1e-3)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    result = train(GENTLE, toy_data(), folder, progress=False)
    return folder, result


@pytest.mark.parametrize("shape", [(2, 2, 2), (8, 1, 1)])
@full
def test_eight_devices_match_one(alone, tmp_path, shape):
    result = train(replace(GENTLE, mesh=MeshConfig(*shape)), toy_data(), tmp_path, progress=False)
    assert_same_log(tmp_path, alone[0])
    assert result.evaluation.loss == pytest.approx(alone[1].evaluation.loss, rel=1e-5)
    assert_close(result.model, alone[1].model, 1e-4)
    shards = result.model.layers.gate.addressable_shards
    assert [shard.data.shape for shard in shards] == [(2, 16 // shape[1], 24 // shape[2])] * 8


@full
def test_two_processes_match_one_device_and_each_reads_only_its_rows(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with ExitStack() as stack:
        hosts = []
        for rank in "01":
            command = [sys.executable, Path(__file__).with_name("one_host.py"), coordinator, rank, tmp_path]
            hosts.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)))
            stack.callback(hosts[-1].kill)
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0]
    assert_same_log(tmp_path, alone[0])
    for rank, output in enumerate(outputs):
        answer = json.loads(output.splitlines()[-1])
        assert answer["rows"] == [row for row in range(12 * 8) if row % 8 // 4 == rank]
        assert answer["loss"] == pytest.approx(alone[1].evaluation.loss, rel=1e-5)
        assert answer["callbacks"] == (0 if rank else 14)


def test_initial_weights_are_the_same_on_every_mesh():
    plan = make_plan(replace(CONFIG, mesh=MeshConfig(1, 4, 2)), 16, jax.devices())
    assert_close(initial_state(plan, BareRule(optax.identity()), seed=4)["model"], init_model(MODEL, seed=4), 0)


def test_an_optax_state_is_sharded_like_the_weights():
    plan = make_plan(replace(CONFIG, mesh=MeshConfig(1, 4, 2)), 16, jax.devices())
    moment = abstract_state(plan, BareRule(optax.adam(0.1)))["optimizer"][0].nu.layers.down[1]
    assert moment.sharding.shard_shape(moment.shape) == (12, 4)


@pytest.mark.parametrize(("batch_size", "data"), [(16, 8), (6, 6), (11, 1)])
def test_a_cpu_splits_the_batch_over_the_devices_that_it_can_fill(batch_size, data):
    plan = make_plan(replace(CONFIG, mesh=MeshConfig(), batch_size=batch_size), 16, jax.devices())
    assert dict(plan.mesh.shape) == {"data": data, "fsdp": 1, "tensor": 1}


def test_less_memory_gives_smaller_microbatches_and_then_more_rematerialisation():
    plans = [make_plan(CONFIG, 16, jax.devices(), memory) for memory in (10**9, 400_000, 1)]
    assert [plan.compute.remat for plan in plans] == ["none", "none", "full"]
    assert plans[0].microbatch_rows == 8 > plans[1].microbatch_rows >= plans[2].microbatch_rows == 1


def test_a_cpu_does_not_rematerialise_just_because_the_weights_are_large():
    model = ModelConfig(49_152, hidden_dim=960, num_layers=32, num_heads=15, head_dim=64, mlp_dim=2560)
    assert make_plan(replace(CONFIG, model=model), 512, jax.devices()).compute.remat == "none"
    assert make_plan(replace(CONFIG, model=model), 8192, jax.devices()).compute.remat == "full"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh": MeshConfig(tensor=4)}, r"key heads .* \(2\)"),
        ({"mesh": MeshConfig(data=3)}, r"batch size \(8\)"),
        ({"mesh": MeshConfig(4, 2, 2)}, "No mesh of 8 devices"),
        ({"microbatch_size": 3}, "must divide the 8 rows"),
    ],
)
def test_work_that_does_not_divide_is_refused(tmp_path, changes, message):
    with pytest.raises(TrainError, match=message):
        train(replace(CONFIG, **changes), toy_data(), tmp_path)


def test_a_run_too_small_for_its_hardware_takes_as_many_devices_from_each_host():
    config = replace(CONFIG, model=replace(MODEL, num_heads=5, num_kv_heads=5), mesh=MeshConfig())
    assert check_mesh(config, 16, devices=16, hosts=2) == 8
    assert check_mesh(replace(config, model=MODEL), 16, devices=16, hosts=2) == 16
    with pytest.raises(TrainError, match="each of 3 hosts"):
        check_mesh(config, 16, devices=12, hosts=3)


def test_a_smaller_mesh_leaves_no_host_out(monkeypatch):
    monkeypatch.setattr("marin_train._parallel.sharding.Mesh", lambda grid, *_, **__: grid)
    devices = [SimpleNamespace(platform="gpu", id=i, process_index=i // 4) for i in range(8)]
    assert [device.id for device in make_mesh(devices, (1, 4, 1)).flat] == [0, 1, 4, 5]


def test_a_rank_beyond_the_hosts_is_refused():
    with pytest.raises(TrainError, match="from 0 to 1"):
        initialize_distributed("127.0.0.1:1", hosts=2, rank=2)


@pytest.mark.parametrize("remat", ["auto", pytest.param("full", marks=full)])
def test_a_step_holds_neither_all_scores_nor_all_logits(remat):
    seq_len = vocab_size = 16_384
    model = replace(MODEL, vocab_size=vocab_size, num_layers=1)
    config = replace(CONFIG, model=model, optimizer=optax.sgd(0.1), batch_size=1, remat=remat)
    step, arguments, _ = abstract_step(config, seq_len, jax.devices())
    used = step.lower(*arguments).compile({"xla_backend_optimization_level": 0}).memory_analysis().temp_size_in_bytes
    assert 0 < used < 4 * seq_len * vocab_size / 8  # An eighth of the logits, or of one head's scores.
