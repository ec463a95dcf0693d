"""The miniature ladder on a Ray cluster of two nodes, with its store on S3. Everything is on loopback."""

import json
import runpy
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import fsspec
import pytest
from miniature import DELPHI
from same_runs import FEW_STEPS, assert_same_batches_and_losses

# Not importorskip, since Ray reads its switches on import.
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not find_spec("ray") or not find_spec("moto"), reason="needs Ray and moto"),
]


# Every Python process notes when it opens one of the sources. A worker's parent is its node.
SPY = """
import os, sys
def note(event, arguments):
    if event == "open" and str(arguments[0]).endswith("prose.jsonl") and "default_worker" in sys.argv[0]:
        open(os.path.join(os.path.dirname(__file__), f"read-on-{os.getppid()}"), "w").close()
sys.addaudithook(note)
"""


@pytest.fixture
def services(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    shared = runpy.run_path(str(Path(__file__).parents[1] / "packages/marin-steps/tests/services.py"))
    with shared["s3_bucket"]() as bucket, shared["ray_cluster"](nodes=2, cpus=1) as cluster:
        yield fsspec.filesystem("s3", use_listings_cache=False), f"{bucket}/store", cluster


def test_a_cluster_that_loses_a_node_gives_one_machines_batches_and_losses(services, fresh, with_few_steps, tmp_path):
    s3, store, cluster = services
    fresh.edit("[5e9]", f"[{{ {FEW_STEPS}, hosts = 2 }}]")
    fresh.edit("[recipe]", f'[hardware]\nray = "{cluster.address}"\n[recipe]')

    with (tmp_path / "messages").open("w") as messages:
        command = [DELPHI, "run", fresh.file, "--store", store, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages)
        try:
            # Each node has one CPU, so by now each is in the middle of a run.
            while len(s3.glob(f"{store}/runs/*/1-*/metrics.jsonl")) < 2:
                assert process.poll() is None, (tmp_path / "messages").read_text()
                time.sleep(0.5)
            assert len(list(tmp_path.glob("read-on-*"))) == 2, "Both nodes tokenized one source."
            cluster.kill_node()
            cluster.add_node()
            output = process.communicate(timeout=900)[0]
        finally:
            process.kill()
    assert process.returncode == 0, (tmp_path / "messages").read_text()
    assert "lost" in (tmp_path / "messages").read_text()

    records = [json.loads(s3.cat_file(path)) for path in s3.glob(f"{store}/*/*/.steps/*.record.json")]
    assert_same_batches_and_losses(records, with_few_steps)

    outcome = json.loads(output)
    first_line = s3.cat_file(f"{outcome['target']['runs'][0]}/metrics.jsonl").splitlines()[0]
    assert json.loads(first_line)["run/mesh/data"] == 2
    assert s3.exists(outcome["report"])
