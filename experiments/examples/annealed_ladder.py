"""A ladder that a file cannot express: AdamW, tied embeddings, and a mixture that turns to prose for its last fifth.

    uv run python -m experiments.examples.annealed_ladder

Copy it and change it. The text and the tokenizer are the built-in ones, so it runs offline in about a minute.
"""

from dataclasses import dataclass

from marin_data import LmDataConfig, TokenizeConfig, mixture, tokenize
from marin_scaling import IsoFlopRecord, forecast_loss
from marin_steps import ArtifactStep, StepContext, StepRunner
from marin_train import AdamW, ModelConfig, TrainConfig, train

from experiments.offline.byte_tokenizer import VOCAB_SIZE, byte_tokenizer_step
from experiments.offline.installed_text import installed_text_step

BUDGETS, WIDTHS, TARGET = (1e9, 3e9, 9e9), (4, 12, 48), 3e10
SEQ_LEN, BATCH_SIZE = 32, 8


@dataclass(frozen=True)
class Run:
    data: LmDataConfig
    training: TrainConfig
    output_path: str


def tokens(kind: str) -> ArtifactStep[object]:
    # For your own: ArtifactStep.adopt("text/wiki", "2026.01", "corpus/wiki"), and the tokenizer likewise.
    text, tokenizer = installed_text_step("numpy"), byte_tokenizer_step()

    def build_config(ctx: StepContext) -> TokenizeConfig:
        return TokenizeConfig(
            train_paths=[f"{ctx.artifact_path(text)}/{kind}.jsonl"],
            cache_path=ctx.output_path,
            tokenizer=ctx.artifact_path(tokenizer),
            validation_share=0.05,
        )

    return ArtifactStep(f"annealed/tokens/{kind}", text.version, tokenize, build_config, resumable=True)


def run_step(budget: float, width: int) -> ArtifactStep[IsoFlopRecord]:
    prose, code = tokens("docs"), tokens("code")
    model = ModelConfig(VOCAB_SIZE, width, 1, num_heads=1, head_dim=width, mlp_dim=4 * width, tie_embeddings=True)
    steps = round(budget / (model.flops_per_token(SEQ_LEN) * SEQ_LEN * BATCH_SIZE))

    def build_config(ctx: StepContext) -> Run:
        last_fifth = {steps * 4 // 5 * BATCH_SIZE: {prose: 9.0, code: 1.0}}
        data = mixture(ctx, train={prose: 1, code: 1}, validation=[prose], schedule=last_fifth)
        return Run(data, TrainConfig(model, AdamW(0.02), BATCH_SIZE, steps), ctx.output_path)

    name = f"annealed/runs/{budget:.0f}-d{width}"
    return ArtifactStep(name, "1", train_and_score, build_config, resumable=True, volatile=["metrics.jsonl"])


def train_and_score(run: Run) -> IsoFlopRecord:
    data = run.data.open(SEQ_LEN, max_validation_rows=256)
    evaluation = train(run.training, data, run.output_path, progress=False).evaluation
    assert evaluation is not None
    model, seen = run.training.model, run.training.steps * BATCH_SIZE * SEQ_LEN
    flops = seen * model.flops_per_token(SEQ_LEN)
    return IsoFlopRecord(seen, evaluation.bits_per_byte, flops, model.parameter_count, label="annealed")


def main() -> None:
    runner = StepRunner()
    sweep = [run_step(budget, width) for width in WIDTHS for budget in BUDGETS]
    runner.run([step.lower() for step in sweep])
    (forecast,) = forecast_loss([runner.result(step) for step in sweep], [TARGET])
    print(f"At {TARGET:g} FLOPs, train {forecast.params:,.0f} parameters on {forecast.tokens:,.0f} tokens.")
    print(f"Expect {forecast.loss:.3f} bits per byte, from {forecast.low:.3f} to {forecast.high:.3f}.")


if __name__ == "__main__":
    main()
