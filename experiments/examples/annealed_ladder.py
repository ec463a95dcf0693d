"""A ladder with no recipe: AdamW, tied embeddings, and a mixture that turns to prose for its last fifth.

uv run python -m experiments.examples.annealed_ladder      # Offline, in about a minute. Copy it and change it.
"""

from marin_scaling import forecast_loss
from marin_train import AdamW, ModelConfig

from experiments.runs import Corpus, Lab, Mixture, Run, Scoring, Source

BUDGETS, WIDTHS, TARGET, SEQ_LEN = (1e9, 3e9, 9e9), (4, 12, 48), 3e10, 32

# For your own text: Source(path="corpus/wiki", version="2026.01").
docs, code = Source(installed="numpy/docs", validation_share=0.05), Source(installed="numpy/code")
corpus = Corpus({"docs": docs, "code": code})
data = Mixture(corpus, {"docs": 1, "code": 1}, stages={0.8: {"docs": 9, "code": 1}})


def run(budget: float, width: int) -> Run:
    model = ModelConfig(corpus.vocab_size, width, 1, 1, head_dim=width, mlp_dim=4 * width, tie_embeddings=True)
    return Run(data, model, AdamW(0.02), budget / model.flops_per_token(SEQ_LEN), batch_size=8, seq_len=SEQ_LEN)


if __name__ == "__main__":
    sweep = Lab().measure([run(budget, width) for width in WIDTHS for budget in BUDGETS], Scoring(["docs"], rows=256))
    (forecast,) = forecast_loss([each.record() for each in sweep], [TARGET])
    print(f"At {TARGET:g} FLOPs, train {forecast.params:,.0f} parameters on {forecast.tokens:,.0f} tokens.")
    print(f"Expect {forecast.loss:.3f} bits per byte, from {forecast.low:.3f} to {forecast.high:.3f}.")
