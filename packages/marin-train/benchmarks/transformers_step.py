"""The other side of train_step.py, which starts it under a Python that has PyTorch and transformers.

It reads a job from its first argument, and then takes one training step for each line on standard input. Each step
is answered by a line of JSON with the seconds and the loss.
"""

import json
import resource
import sys
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

job = json.loads(sys.argv[1])
device = torch.device(job["device"])
model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, attn_implementation="sdpa")
model.to(device).train()
optimizer = torch.optim.AdamW(
    model.parameters(), job["learning_rate"], tuple(job["betas"]), job["epsilon"], weight_decay=0, fused=True
)
batches = torch.from_numpy(np.load(job["batches"])).long()


def loss_of(tokens):
    with torch.autocast(device.type, torch.bfloat16, enabled=job["dtype"] == "bfloat16"):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


if job["compile"]:
    loss_of = torch.compile(loss_of)

for step, _ in enumerate(sys.stdin):
    started, cpu_started = time.perf_counter(), time.process_time()
    microbatches = batches[step].to(device).split(job["microbatch"])
    total = 0.0
    for tokens in microbatches:
        loss = loss_of(tokens) / len(microbatches)
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), job["max_grad_norm"])
    optimizer.step()
    optimizer.zero_grad()
    answer = {"loss": float(total)}  # Waits for the device.
    answer |= {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}
    answer["peak_kib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(answer), flush=True)
