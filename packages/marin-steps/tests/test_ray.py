"""The Ray backend on a real cluster of two nodes. The second has the label SPOT, and is the one to be killed."""

import dataclasses
import importlib.util
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import services
from marin_steps import ArtifactStep, Ray, Resources, StepError, StepRunner, current_step, step
from marin_steps._backends.checkout import Checkout
from marin_steps._backends.tpu import PLACE_IN_SLICE, SLICE, SLICE_TYPE
from marin_steps._code.modules import Module
from stoppable import newest_process, saving_source, saving_step, tally
from test_workers import complain, die, gpu_and_memory
from toys import (
    TESTS,
    Signals,
    finish,
    held_step,
    is_running,
    names,
    read,
    save,
    start_python,
    start_runner,
    wait_until,
    write,
)

SPOT = {"ray.io/accelerator-type": "spot"}
on_ray = pytest.mark.full


def need_ray():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed.")


@pytest.fixture(scope="module")
def cluster(bucket):
    need_ray()
    with services.ray_cluster(nodes=1) as cluster:
        cluster.add_node(labels=SPOT)
        yield cluster


@pytest.fixture
def backend(cluster):
    with Ray(cluster.address, env={"GREETING": "hello"}, retries=2, wait_seconds=300) as backend:
        yield backend


@pytest.fixture
def on_cluster(backend, tmp_path):
    return StepRunner(tmp_path / "store", backend, lease_seconds=15)


def node_id(*_):
    import ray

    return ray.get_runtime_context().get_node_id()


def meet(output_path):
    """Rank 1 can finish only while rank 0 listens at the coordinator's address."""
    here = current_step()
    host, port = here.coordinator.rsplit(":", 1)
    print("hello from rank", here.rank)
    write(f"{output_path}/rank{here.rank}.txt", os.environ.get("SLURMD_NODENAME") or node_id())
    if here.rank == 0:
        with socket.create_server((host, int(port))) as server, server.accept()[0] as peer:
            return here.hosts, peer.makefile().read(), os.environ["GREETING"]

    def call():
        with socket.socket() as peer:
            return not peer.connect_ex((host, int(port))) and peer.send(b"rank %d" % here.rank)

    return wait_until(call)


@on_ray
def test_a_step_starts_on_all_its_hosts_with_ranks_and_a_coordinator(backend, s3_prefix):
    runner, gang = StepRunner(s3_prefix, backend), step(meet, resources=Resources(hosts=2))()
    runner.run([gang])
    assert runner.result(gang) == (2, "rank 1", "hello")
    assert len({read(f"{gang.path(s3_prefix)}/rank{rank}.txt") for rank in (0, 1)}) == 2
    assert list(runner._store.read(gang._key).files) == ["rank0.txt", "rank1.txt"]
    assert "hello from rank 1" in read(runner._store.log_path(gang._key, 1))
    assert not runner.run([gang]).built


def fail_on_rank_1(folder):
    if current_step().rank == 0:
        Signals(folder).hold()
    Signals(folder).wait_for(1)
    raise ValueError("bad shard")


@on_ray
def test_an_error_on_one_rank_ends_the_others_and_is_not_retried(on_cluster, signals):
    with pytest.raises(StepError, match=r"on rank 1: ValueError: bad shard\n.*rank1\.log"):
        on_cluster.run([step(fail_on_rank_1, resources=Resources(hosts=2))(str(signals.folder))])
    assert len(signals.started()) == 1
    wait_until(lambda: not any(map(is_running, signals.wait_for(1))))


@on_ray
def test_a_lost_worker_is_retried_and_an_error_is_not(on_cluster, tmp_path, capsys):
    lost, error = tmp_path / "lost", tmp_path / "error"
    with pytest.raises(StepError, match="ValueError: bad input") as caught:
        on_cluster.run([step(die)(lost, 1), step(complain)(error)])
    assert (lost.read_text(), error.read_text(), names(caught.value.summary.built)) == ("xx", "x", ["die"])
    assert "die@1: a worker or its node was lost" in capsys.readouterr().err
    assert all(text in read(caught.value.summary.failed[0].log) for text in ("from C", "from a child", "Traceback"))


def spread(tally):
    @dataclasses.dataclass
    class Found:
        node: str
        greeting: str

    executor = current_step().executor()
    found = list(executor.map(lambda _: Found(node_id(), os.environ["GREETING"]), range(4)))
    executor.submit(die, tally, 1).result()
    error = executor.submit(int, "x").exception()
    return len({each.node for each in found}), {(type(each) is Found, each.greeting) for each in found}, repr(error)


@on_ray
def test_the_executor_spreads_over_the_nodes_and_retries_a_lost_task(on_cluster, tmp_path):
    wide = step(spread)(tmp_path / "tally")
    on_cluster.run([wide])
    assert on_cluster.result(wide) == (
        2,
        {(True, "hello")},
        """ValueError("invalid literal for int() with base 10: 'x'")""",
    )
    assert (tmp_path / "tally").read_text() == "xx"


@on_ray
def test_a_node_is_killed_in_mid_step_and_the_step_resumes_when_another_joins(cluster, on_cluster, signals, capsys):
    gang = held_step(signals.folder, with_child=False, resources=Resources(hosts=2), resumable=True)
    said = []

    with ThreadPoolExecutor(1) as background:
        run = background.submit(on_cluster.run, [gang])
        try:
            held = signals.wait_for(2)
            cluster.kill_node()
            wait_until(lambda: said.append(capsys.readouterr().err) or "Waiting up to" in "".join(said))
            assert not any(map(is_running, held))
        finally:
            signals.go()
            cluster.add_node(labels=SPOT)
        run.result()
    assert "held@1: a worker or its node was lost" in "".join(said)
    assert [read(f"{gang.path(on_cluster.prefix)}/rank{rank}.txt") for rank in (0, 1)] == ["xx", "xx"]


@on_ray
def test_a_step_goes_where_its_accelerator_is_and_fails_if_that_does_not_come_back(cluster, tmp_path, signals):
    pinned = held_step(signals.folder, with_child=False, resources=Resources(accelerator="spot"))
    with Ray(cluster.address, wait_seconds=0) as backend, ThreadPoolExecutor(1) as background:
        run = background.submit(StepRunner(tmp_path / "store", backend, lease_seconds=15).run, [pinned])
        signals.wait_for(1)
        cluster.kill_node()
        try:
            with pytest.raises(StepError, match=r"1 CPU \(spot\) needed, but the cluster has 1 node with 1 CPU"):
                run.result(240)
        finally:
            signals.go()
            cluster.add_node(labels=SPOT)


@on_ray
def test_what_the_cluster_lacks_is_named_beside_missing_data(on_cluster, tmp_path):
    big = step(node_id, resources=Resources(gpus=8))(ArtifactStep.adopt("raw", "1", tmp_path / "absent"))
    with pytest.raises(StepError, match=r"8 GPUs needed, but the cluster has 1 node with 1 CPU; .*\n  raw@1 adopts"):
        on_cluster.run([big])


def hold_with_a_task(folder):
    task = current_step().executor().submit(Signals(folder).hold, with_child=False)
    Signals(folder).hold()
    task.result()


@on_ray
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_workers_tasks_and_children_end_with_the_runner(cluster, tmp_path, signals, how):
    source = f"[step(__import__('test_ray').hold_with_a_task)({str(signals.folder)!r})]"
    with start_runner(tmp_path / "store", f"Ray({cluster.address!r})", source) as process:
        held = signals.wait_for(2)
        process.send_signal(how)
    assert len(held) == 3
    wait_until(lambda: not any(map(is_running, held)), 60)


@on_ray
def test_all_ranks_save_when_one_is_preempted_and_when_the_runner_is_stopped(cluster, tmp_path, signals):
    backend, source = f"Ray({cluster.address!r}, retries=0)", saving_source(signals, "Resources(hosts=2)")
    with start_runner(tmp_path / "store", backend, source, lease_seconds=15) as runner:
        signals.wait_for(2)
        os.kill(newest_process(signals), signal.SIGTERM)
        wait_until(lambda: len(signals.started()) == 4 or runner.poll() is not None)
        runner.terminate()
        assert runner.wait(30) == 143, runner.stderr.read()
    assert [tally(saving_step(signals.folder), tmp_path / "store", rank) for rank in (0, 1)] == ["xsxs"] * 2


@on_ray
def test_steps_share_a_gpu(cluster, on_cluster, signals):
    cluster.add_node(cpus=4, num_gpus=1)
    thirds = [step(gpu_and_memory, resources=Resources(gpus=1 / 3))(str(signals.folder), 3, each) for each in "abc"]
    try:
        on_cluster.run(thirds)
    finally:
        cluster.kill_node()
    assert set(map(on_cluster.result, thirds)) == {("0", "0.267")}


@on_ray
def test_under_uv_the_working_folder_is_not_uploaded(cluster, tmp_path, monkeypatch):
    if not (uv := shutil.which("uv")):
        pytest.skip("uv is not installed.")
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    script = f"""
        import ray
        from marin_steps import *
        with Ray({cluster.address!r}) as backend:
            StepRunner("store", backend).check([step(lambda: None, name="idle")()])
            print(ray.is_initialized(), ray.get_runtime_context().runtime_env.get("working_dir"))
    """
    save(tmp_path, {"script.py": script})
    options = "--no-project", "--offline", "--python", sys.executable
    assert finish(start_python(tmp_path, "run", *options, "script.py", python=uv)) == "True None"


def place_in_slice(*_):
    import ray

    labels = ray.get_runtime_context().get_node_labels()
    assert labels[PLACE_IN_SLICE] == str(current_step().rank)
    return labels[SLICE]


def on_slice(kind, hosts=1):
    return step(place_in_slice, resources=Resources(tpu_chips=4, hosts=hosts, accelerator=kind))(kind)


def tpu_host(name, kind, place=0):
    """As Ray describes it on a TPU VM."""
    head = {f"TPU-{kind}-head": 1} if place == 0 else {}
    return {"resources": {"TPU": 4, **head}, "labels": {SLICE: name, SLICE_TYPE: kind, PLACE_IN_SLICE: str(place)}}


@on_ray
def test_a_slice_is_asked_for_by_its_head_and_used_once_all_its_hosts_have_joined(cluster, tmp_path):
    import ray

    def pending():
        groups = ray.util.placement_group_table().values() if ray.is_initialized() else []
        return [group["bundles"] for group in groups if group["state"] == "PENDING"]

    wide = on_slice("v4-16", hosts=2)
    with Ray(cluster.address, autoscaling=True, wait_seconds=200) as backend, ThreadPoolExecutor(1) as background:
        runner = StepRunner(tmp_path / "store", backend)
        runner.check([wide])
        run = background.submit(runner.run, [wide])
        assert wait_until(pending) == [{0: {"TPU-v4-16-head": 1.0}}]
        for place in 0, 1:
            cluster.add_node(**tpu_host("rented", "v4-16", place))
        run.result()
    cluster.kill_node(), cluster.kill_node()
    assert runner.result(wide) == "rented"


@on_ray
def test_an_autoscaler_that_may_rent_one_slice_at_a_time_serves_steps_of_two_types(tmp_path):
    need_ray()
    types = {kind: tpu_host(f"the-{kind}", kind) for kind in ("v4-8", "v6e-4")}
    for each in types.values():
        each["resources"]["CPU"] = 1
    source = f"list(map(__import__('test_ray').on_slice, {list(types)}))"
    with services.autoscaling_ray_cluster(types, max_workers=1) as address:
        finish(start_runner(tmp_path / "store", f"Ray({address!r}, wait_seconds=200)", source))
    assert [StepRunner(tmp_path / "store").result(on_slice(kind)) for kind in types] == ["the-v4-8", "the-v6e-4"]


@on_ray
def test_without_an_address_it_starts_a_cluster_that_ctrl_c_ends_once_the_step_has_saved(tmp_path, signals):
    need_ray()
    # A terminal signals the whole group, Ray's own processes included.
    backend = "__import__('os').setpgid(0, 0) or Ray()"
    with services.ray_on_loopback(), start_runner(tmp_path / "store", backend, saving_source(signals)) as runner:
        held = signals.wait_for(1)
        os.killpg(runner.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in runner.communicate(timeout=60)[1]
    assert tally(saving_step(signals.folder), tmp_path / "store") == "xs"
    wait_until(lambda: not any(map(is_running, held)))


def how_ray_is_reached():
    import psutil
    from ray._raylet import AuthenticationMode, get_authentication_mode

    processes = psutil.Process(int(os.environ["RUNNER_PID"])).children(recursive=True)
    sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    has_dashboard = any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
    has_token = get_authentication_mode() == AuthenticationMode.TOKEN
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets}, has_token, has_dashboard


@on_ray
def test_a_cluster_of_its_own_listens_on_loopback_with_a_token_and_lacks_the_process_that_looks_around(tmp_path):
    need_ray()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("It starts Ray without the tests' switches, so it needs a network namespace with only loopback.")
    code = f"""
import os, ray
from marin_steps import *
from test_ray import how_ray_is_reached
os.environ["RUNNER_PID"] = str(os.getpid())
with Ray() as backend:
    runner, asking = StepRunner({str(tmp_path)!r}, backend), step(how_ray_is_reached)()
    runner.run([asking])
print(runner.result(asking), os.environ["RAY_AUTH_MODE"])
"""
    process = start_python(TESTS, "-c", code, RAY_AUTH_MODE="disabled", RAY_worker_niceness="0")
    assert finish(process) == "({'127.0.0.1'}, True, False) disabled"


@on_ray
def test_an_address_where_nothing_listens_is_named_beside_missing_data(tmp_path):
    need_ray()
    with services.ray_on_loopback(), socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        runner = StepRunner(tmp_path, Ray(f"127.0.0.1:{silent.getsockname()[1]}"))
        with pytest.raises(StepError, match=r"Cannot use Ray at .*ConnectionRefusedError.*\n  raw@1 adopts"):
            runner.run([step(node_id)(ArtifactStep.adopt("raw", "1", tmp_path / "absent"))])


def test_a_node_with_other_source_is_refused(tmp_path, monkeypatch):
    for machine in "runner", "node":
        write(f"{tmp_path}/{machine}/shared_module.py", "RATE = 1")
    checkout = Checkout.here([Module("shared_module", f"{tmp_path}/runner/shared_module.py", b"RATE = 1")])
    monkeypatch.syspath_prepend(tmp_path / "node")
    checkout.enter()
    Path(tmp_path, "node/shared_module.py").write_text("RATE = 2")
    with pytest.raises(StepError, match=r"node/shared_module\.py on .* differs from the runner's copy"):
        checkout.enter()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StepError, match=r"marin-steps\[ray\]"):
        Ray()
