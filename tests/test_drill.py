"""The fault drill, for the studies: whatever is killed, deleted or damaged, the ladder ends with the same answers."""

import json
import random
import shutil
import subprocess
import time

import pytest
from miniature import DELPHI, Miniature

pytestmark = pytest.mark.full

STUDIES = """\
[search]
flops = 1e8
runs = 8
checks = 1

[tune]
budgets = [1e8]
max_flops = 6e8
batch = false

[hardware]
cpus = 1

[variants.plain]

[variants.annealed]
stages = [{ at = 0.5, weights = { prose = 1, code = 3 } }]

[recipe]"""


def answers(outcome):
    targets = {name: [target["observed"] for target in own["targets"]] for name, own in outcome["mixtures"].items()}
    return outcome["search"]["weights"], outcome["tuning"], outcome["variants"], targets


def with_studies(folder):
    ladder = Miniature(folder)
    ladder.edit("budgets = [4e8, 1e9, 2.5e9]\n", "")
    ladder.edit("[5e9]", "[{ width = 8, tokens = 1e4 }]")
    ladder.edit("[recipe]", STUDIES)
    return ladder


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    ladder = with_studies(tmp_path_factory.mktemp("calm"))
    ladder.outcome = ladder.run()
    return ladder


def test_kills_in_each_study_change_no_answer(calm, tmp_path):
    ladder = with_studies(tmp_path)
    for has_begun in "runs/*/.steps/*.record.json", "search/found/.steps/*.record.json", "trunks/*/1-*":
        process = subprocess.Popen([DELPHI, "run", ladder.file], stderr=subprocess.PIPE, stdout=subprocess.PIPE)
        while not any(ladder.store.glob(has_begun)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.kill()
        process.communicate(timeout=120)
    assert answers(ladder.run()) == answers(calm.outcome)


@pytest.mark.parametrize("seed", range(4))
def test_pieces_that_are_deleted_or_damaged_change_no_answer(calm, tmp_path, seed):
    ladder, draw = Miniature(shutil.copytree(calm.folder, tmp_path / "copy")), random.Random(seed)
    for kind in "runs", "trunks", "scores", "search", "tuning", "tokens", "leaks", "report":
        paths = sorted((ladder.store / kind).rglob("*"))
        if draw.random() < 0.5:
            shutil.rmtree(draw.choice([path for path in paths if path.is_dir()]))
        else:
            file = draw.choice([path for path in paths if path.is_file() and path.stat().st_size])
            content = bytearray(file.read_bytes())
            content[draw.randrange(len(content))] ^= 1
            file.write_bytes(content)
    assert answers(ladder.run()) == answers(calm.outcome)


def test_a_branch_that_has_lost_its_weights_and_its_trunks_checkpoint_exports_the_same_model(calm, tmp_path):
    ladder = Miniature(shutil.copytree(calm.folder, tmp_path / "copy"))
    ladder.delphi("export", ladder.file, tmp_path / "before", "--run", "annealed")
    for folder in *ladder.store.glob("trunks/*/1-*/checkpoints"), *ladder.store.glob("runs/d8-*/1-*/checkpoints"):
        shutil.rmtree(folder)
    ladder.delphi("export", ladder.file, tmp_path / "after", "--run", "annealed")
    before, after = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("before", "after"))
    assert before == after

    ladder.edit("code = 3 }", "code = 4 }")
    assert json.loads(ladder.delphi("run", ladder.file, "--json").stdout)["trained"] >= 1
