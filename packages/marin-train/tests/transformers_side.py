"""Run by another interpreter, which has transformers: what it makes of each folder on the command line.

From `tokens.npy` in the folder, it writes there the logits, a greedy continuation and its own export. From
`texts.json`, it writes the ids that the export gives, and those that the tokenizer in `source/` gives by itself.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig


def compute(folder):
    source = folder / "ours" if (folder / "ours").exists() else (folder / "source.txt").read_text()
    model, report = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True)
    assert not any(report.values()), report
    model = model.float()
    tokens = torch.from_numpy(np.load(folder / "tokens.npy")).long()
    with torch.no_grad():
        np.save(folder / "logits.npy", model(tokens).logits.numpy())
        prompt = tokens[:1, :12]
        reply = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, do_sample=False)
    np.save(folder / "greedy.npy", reply[0, 12:].numpy())
    if (folder / "ours").exists():
        model.save_pretrained(folder / "theirs", max_shard_size="20KB")


def tokenize(folder):
    texts = json.loads((folder / "texts.json").read_text())
    exported, own = (
        AutoTokenizer.from_pretrained(folder / "ours"),
        Tokenizer.from_file(f"{folder}/source/tokenizer.json"),
    )
    found = {
        "exported": dict(exported(texts)),
        "own": [own.encode(text, add_special_tokens=False).ids for text in texts],
        "added": len(exported) - own.get_vocab_size(),
        "eos": exported.eos_token_id,
        "stops": GenerationConfig.from_pretrained(folder / "ours").eos_token_id,
        "length": exported.model_max_length,
    }
    (folder / "found.json").write_text(json.dumps(found))


torch.set_num_threads(1)
for folder in map(Path, sys.argv[1:]):
    (tokenize if (folder / "texts.json").exists() else compute)(folder)
