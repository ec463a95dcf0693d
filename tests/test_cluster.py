"""The miniature ladder on a Ray cluster of two nodes, with its store on S3. Everything is on loopback."""

import json
import re
import runpy
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import fsspec
import pytest
from miniature import DELPHI

# Not importorskip, since Ray reads its switches on import.
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not find_spec("ray") or not find_spec("moto"), reason="needs Ray and moto"),
]


@pytest.fixture
def services():
    shared = runpy.run_path(str(Path(__file__).parents[1] / "packages/marin-steps/tests/services.py"))
    with shared["s3_bucket"]() as bucket, shared["ray_cluster"](nodes=2, cpus=1) as cluster:
        yield fsspec.filesystem("s3", use_listings_cache=False), f"{bucket}/store", cluster


def test_a_cluster_that_loses_a_node_gives_one_machines_batches_and_losses(services, fresh, undisturbed, tmp_path):
    s3, store, cluster = services
    fresh.edit("targets = [5e9]", "targets = [{ flops = 5e9, hosts = 2 }]")
    fresh.edit("validation_share = 0.1", "validation_share = 0.1\nshard_bytes = 20_000")
    fresh.edit("[recipe]", f'[hardware]\nray = "{cluster.address}"\n[recipe]')

    with (tmp_path / "messages").open("w") as messages:
        command = [DELPHI, "run", fresh.file, "--store", store, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages)
        try:
            # Each node has one CPU, so by now each is in the middle of a run.
            while len(re.findall(r"runs/\S+ started", (tmp_path / "messages").read_text())) < 2 or (
                len(s3.glob(f"{store}/runs/*/1-*/metrics.jsonl")) < 2
            ):
                assert process.poll() is None, (tmp_path / "messages").read_text()
                time.sleep(0.5)
            cluster.kill_node()
            cluster.add_node()
            output = process.communicate(timeout=900)[0]
        finally:
            process.kill()
    assert process.returncode == 0, (tmp_path / "messages").read_text()
    assert "lost" in (tmp_path / "messages").read_text()

    records = [json.loads(s3.cat_file(path)) for path in s3.glob(f"{store}/runs/*/.steps/*.record.json")]
    there, here = (
        {record["fingerprint"]: record["result"] for record in each}
        for each in (records, undisturbed.records("runs").values())
    )
    assert there.keys() == here.keys()
    for fingerprint, result in there.items():
        assert result["rows_identity"] == here[fingerprint]["rows_identity"]
        assert result["scores"] == pytest.approx(here[fingerprint]["scores"], rel=1e-3)

    outcome = json.loads(output)
    first_line = s3.cat_file(f"{outcome['target']['runs'][0]}/metrics.jsonl").splitlines()[0]
    assert json.loads(first_line)["run/mesh/data"] == 2
    assert s3.exists(outcome["report"])
