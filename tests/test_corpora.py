"""From a data set on a Hub, through a learnt tokenizer, to a model that transformers reads as we do."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest
from marin_data import TextEncoder

pytestmark = pytest.mark.full

LADDER = """\
store = "store"
targets = [{ width = 8, tokens = 2e4 }]
sources.web = { hub = "lab/web", max_bytes = 1e5, weight = 1, validation_share = 0.1 }
tokenizer.train = 400
recipe = { seq_len = 16, overrides = { widths = [8], head_dim = 2, min_steps = 5 } }
"""
READ = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer(json.load(sys.stdin))["input_ids"]
print(json.dumps([ids, model.generation_config.eos_token_id, model.config.max_position_embeddings]))
"""


def test_a_hub_data_set_is_fetched_once_and_its_model_exports_with_the_same_ids(fresh):
    lines = (fresh.folder / "prose.jsonl").read_bytes()
    fresh.file.write_text(LADDER)
    serving_hub = runpy.run_path(Path(__file__).parents[1] / "packages/marin-data/tests/hub_server.py")["serving_hub"]
    with serving_hub() as hub:
        hub.publish("lab/web", {"data/train-0.jsonl": lines, "data/train-1.jsonl": lines, "README.md": b"Text."})
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(fresh.folder / "hf"), "HF_HUB_OFFLINE": "0"}
        first = fresh.run(env=environment)
        assert "data/train-1.jsonl" not in hub.sent
    again = fresh.run(env=environment)
    assert (first["trained"], again["built"], again["target"]) == (1, 0, first["target"])

    fresh.delphi("export", fresh.file, folder := fresh.folder / "export", env=environment)
    texts = [json.loads(line)["text"] for line in lines.splitlines()[:200]]
    ours = TextEncoder(f"{first['target']['runs'][0]}/tokenizer")
    for name in "TRANSFORMERS_PYTHON", "TRANSFORMERS4_PYTHON":
        python = os.environ.get(name) or pytest.skip(f"needs ${name}")
        said = subprocess.run([python, "-c", READ, folder], input=json.dumps(texts), text=True, stdout=subprocess.PIPE)
        assert json.loads(said.stdout) == [[ids.tolist() for ids in ours.encode(texts)], [ours.eos_id], 16]
