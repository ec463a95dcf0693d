"""Cleaning on a Ray cluster of two nodes, on loopback."""

import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
from marin_steps import InProcess

from experiments.runs import Corpus, Hardware, Lab, Round, Source

pytestmark = [pytest.mark.full, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]

# It notes the node that runs it, which is a worker's parent. It uses a file beside it, which must travel too.
FILTER = """
import os
from limits import SHORTEST

def keep(text):
    open(os.path.join(os.path.dirname(__file__), f"ran-on-{os.getppid()}"), "w").close()
    return len(text) >= SHORTEST
"""


def test_two_nodes_share_a_cleaning_and_give_one_processs_files(fresh):
    (fresh.folder / "filters.py").write_text(FILTER)
    (fresh.folder / "limits.py").write_text("SHORTEST = 120\n")
    rules = {"dedup": "near", "filter": f"{fresh.folder}/filters.py:keep"}
    source = Source(path=str(fresh.folder / "prose.jsonl"), shard_bytes=10_000, clean=rules)
    step = Corpus({"prose": source}).cleanings["prose"]

    def cleaned(lab):
        with lab.working():
            lab.build(Round("Clean", steps=[step]))
        files = sorted(Path(lab.runner.path(step)).glob("*.jsonl"))
        return lab.result(step), [json.loads(line) for file in files for line in file.read_bytes().splitlines()]

    services = runpy.run_path(str(Path(__file__).parents[1] / "packages/marin-steps/tests/services.py"))
    with services["ray_cluster"](nodes=2, cpus=1) as cluster:
        result, records = cleaned(Lab(str(fresh.folder / "shared"), Hardware(ray=cluster.address)))
    assert len(list(fresh.folder.glob("ran-on-*"))) == 2
    assert min(result.dropped["filter"], result.dropped["exact"]) > 0
    assert (result, records) == cleaned(Lab(str(fresh.store), backend=InProcess()))
