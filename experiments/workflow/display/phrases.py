"""The sentences and rows that the terminal and the report share."""

from experiments.studies.tuning.law import PowerLaw, TunedRates
from experiments.studies.variants.difference import Difference
from experiments.workflow.outcome import TargetOutcome, TaskOutcome

Row = dict[str, object]


def model_of(target: TargetOutcome) -> str:
    total = f" active of {target.total_params:,}" * (target.total_params != target.params)
    return (
        f"At {target.flops:.3g} FLOPs: width {target.hidden_dim}, depth {target.num_layers}, "
        f"{target.params:,}{total} parameters, {target.tokens:,} tokens."
    )


def forecast_of(target: TargetOutcome, unit: str) -> str:
    caveat = ", assuming fresh text, although it repeats some" * target.assumes_fresh_text
    return f"{target.forecast:.4f} {unit}, 95% interval {target.low:.4f} to {target.high:.4f}{caveat}"


def observation_of(target: TargetOutcome, unit: str) -> str:
    if target.observed is None:
        return "nothing: the run diverged"
    observed = f"{target.observed:.4f} {unit}"
    if target.forecast is None or target.low is None or target.high is None:
        return observed
    observed += f", {target.observed / target.forecast - 1:+.1%} from the forecast"
    if not target.is_a_test:
        return f"{observed}. This is no test of it, since the law was fitted to runs that reach as far"
    return f"{observed} and {'inside' if target.low <= target.observed <= target.high else 'OUTSIDE'} the interval"


def difference_of(found: Difference) -> str:
    if found.low is None or found.high is None:
        return f"{found.change:+.2%}. One seed cannot show the noise, so list more under `seeds`"
    return (
        f"{found.change:+.2%} ({found.low:+.2%} to {found.high:+.2%}) over {found.seeds} paired seeds: {found.verdict}"
    )


def task_rows(target: TargetOutcome) -> list[Row]:
    def row(name: str, task: TaskOutcome) -> Row:
        forecast = task.reason or ""
        if task.forecast is not None:
            forecast = f"{task.forecast:.1%} ({task.low:.1%} to {task.high:.1%})"
        return {"Task": name, "Forecast": forecast, "Accuracy": "" if task.observed is None else f"{task.observed:.1%}"}

    mean = {"(mean)": target.mean_accuracy} if target.mean_accuracy else {}
    return [row(name, task) for name, task in (target.tasks | mean).items()]


def tokenizer_rows(bytes_per_token: dict[str, dict[str, float]]) -> list[Row]:
    return [
        {"Tokenizer": name, "Source": source, "Bytes for each token": f"{ratio:.2f}"}
        for name, ratios in sorted(bytes_per_token.items())
        for source, ratio in sorted(ratios.items())
    ]


def tuning_rows(tuning: dict[str, TunedRates]) -> list[Row]:
    def multiple(law: PowerLaw) -> str:
        return f"{law.value:.2g}x ({law.low:.2g} to {law.high:.2g})"

    return [
        {
            "Tuned": name,
            "learning_rate": multiple(rates.learning_rate),
            "adam_lr": multiple(rates.adam_lr) if rates.adam_lr else "",
            "Batch": f"{rates.batch:g}x",
            "At": f"{rates.learning_rate.params:,.0f} parameters, {rates.learning_rate.tokens:,.0f} tokens",
        }
        for name, rates in tuning.items()
    ]
