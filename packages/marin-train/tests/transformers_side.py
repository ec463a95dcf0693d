"""Run by another interpreter, which has transformers: what it makes of each model folder on the command line.

It reads `tokens.npy` in the folder and writes there the logits, a greedy continuation and its own export.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

torch.set_num_threads(1)
for folder in map(Path, sys.argv[1:]):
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
