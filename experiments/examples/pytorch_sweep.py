"""An IsoFLOP sweep with another trainer: transformers models read a token cache, and marin-scaling fits their runs.

    marin-data learn-tokenizer corpus/ --vocab-size 512 --output tokenizer
    marin-data tokenize corpus/ --tokenizer tokenizer --cache cache
    python experiments/examples/pytorch_sweep.py cache

It needs torch, transformers, marin-data and marin-scaling, and a few megabytes of text. The budgets suit a laptop.
"""

import sys

import torch
from marin_data import MixtureData, TorchDataset, lm_mixture_data_config, transformers_inputs
from marin_scaling import IsoFlopRecord, forecast_loss
from transformers import LlamaConfig, LlamaForCausalLM

BUDGETS, WIDTHS, TARGET = (1.5e9, 3e9, 6e9), (4, 10, 32), 2e10
SEQ_LEN, BATCH_SIZE = 32, 16


def run(data: MixtureData, budget: float, width: int) -> IsoFlopRecord:
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=data.vocab_size, **shape))
    flops_per_token = 6 * model.num_parameters(exclude_embeddings=True)
    steps = round(budget / (flops_per_token * BATCH_SIZE * SEQ_LEN))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in TorchDataset(data, BATCH_SIZE, steps):
        model(**batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    held_out = data.validation["text"]
    inputs = transformers_inputs(held_out.rows(0, held_out.num_rows))
    with torch.no_grad():
        loss = float(model(**{name: torch.from_numpy(array) for name, array in inputs.items()}).loss)
    tokens = steps * BATCH_SIZE * SEQ_LEN
    print(f"{budget:.2g} FLOPs, width {width}: {tokens:,} tokens, loss {loss:.3f}")
    return IsoFlopRecord(tokens, loss, flops_per_token * tokens, model.num_parameters(), "llama", budget=budget)


if __name__ == "__main__":
    mixture = lm_mixture_data_config({"text": sys.argv[1]}, {"text": 1}, validation=["text"])
    data = mixture.open(SEQ_LEN, max_validation_rows=512)
    (forecast,) = forecast_loss([run(data, budget, width) for budget in BUDGETS for width in WIDTHS], TARGET)
    print(f"Expect {forecast.loss:.3f} ({forecast.low:.3f} to {forecast.high:.3f}) at {TARGET:.2g} FLOPs")
