"""A ladder's plan and its outcome, as text for a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from experiments.ladder.hardware import slice_name
from experiments.ladder.outcome import Outcome, TargetOutcome
from experiments.ladder.plan import Plan, PlannedRun, PlannedSource
from experiments.ladder.settings import Ladder


def outcome_json(outcome: Outcome) -> dict[str, Any]:
    """Everything, and at the top level the first mixture's budgets and its largest target."""
    whole = asdict(outcome)
    first = next(iter(whole["mixtures"].values()))
    return whole | {"budgets": first["budgets"], "target": first["targets"][-1] if first["targets"] else None}


def outcome_text(outcome: Outcome) -> Iterator[str]:
    for name, mixture in outcome.mixtures.items():
        bracketed = sum(budget.bracketed for budget in mixture.budgets)
        yield (
            f"{f'{name}: optimal' if len(outcome.mixtures) > 1 else 'Optimal'} tokens = {mixture.A:.3g} x "
            f"FLOPs^{mixture.alpha:.3f}, from {bracketed} bracketed budgets of {len(mixture.budgets)}."
        )
        yield from (f"  Note: {warning}" for warning in mixture.warnings)
        for target in mixture.targets:
            yield from _target_text(target, outcome.metric.replace("_", " "))
        yield ""
    if outcome.comparisons:
        rows = [
            (
                f"{c.flops:.3g}",
                f"{c.better} ({c.better_loss:.4f})",
                f"{c.worse} ({c.worse_loss:.4f})",
                f"{c.compute_multiple:.2f}x" if c.compute_multiple else "out of range",
                "yes" if c.significant else "no",
            )
            for c in outcome.comparisons
        ]
        yield from table(("FLOPs", "Better", "Worse", "Compute to match", "Beyond the intervals"), rows)
    yield f"{outcome.built} steps built, {outcome.cached} cached."
    yield f"Report: {outcome.report}"


def _target_text(target: TargetOutcome, unit: str) -> Iterator[str]:
    yield (
        f"At {target.flops:.3g} FLOPs: width {target.hidden_dim}, depth {target.num_layers}, "
        f"{target.params:,} parameters, {target.tokens:,} tokens."
    )
    yield f"  Forecast  {target.forecast:.4f} {unit}, 95% interval {target.low:.4f} to {target.high:.4f}"
    if target.observed is None:
        yield "  Observed  nothing: the run diverged"
    else:
        where = "inside" if target.low <= target.observed <= target.high else "OUTSIDE"
        error = target.observed / target.forecast - 1
        yield f"  Observed  {target.observed:.4f} {unit}, {error:+.1%} from the forecast and {where} the interval"


def plan_text(plan: Plan, ladder: Ladder) -> Iterator[str]:
    header = "Mixture", "Run", "Width", "Layers", "Parameters", "Tokens", "Batch", "Rate", "Hardware", "Time", "State"
    yield from table(header, map(_run_row, plan.runs))
    if any(each.is_provisional for each in plan.runs):
        yield "* The model that the recipe expects. The fit decides the real one.\n"
    yield from table(
        ("Mixture", "Source", "Share", "Tokens in the longest run", "Epochs"), map(_source_row, plan.sources)
    )
    yield from table(("Other step", "State"), [(f"{e.name}@{e.version}", e.state) for e in plan.other_steps])

    explained = defaultdict(list)
    for entry in (*plan.other_steps, *(each.entry for each in plan.runs)):
        if entry.reasons and entry.reasons not in (("never built",), ("not pinned yet",)):
            explained[entry.state, entry.reasons].append(entry.name)
    for (state, reasons), names in explained.items():
        yield "\n    ".join(
            [f"{'To build' if state == 'build' else state.capitalize()}: {', '.join(names)}", *reasons, ""]
        )

    if plan.missing:
        yield "\n    ".join(["Not found:", *plan.missing, ""])

    to_train = [each.run.candidate.flops for each in plan.runs if each.entry.state == "build"]
    yield f"{len(plan.runs)} runs, {sum(each.run.candidate.flops for each in plan.runs):.3g} FLOPs in all."
    if not to_train:
        yield "Nothing is left to train."
        return
    yield f"{len(to_train)} to train, {sum(to_train):.3g} FLOPs: about {_duration(plan.seconds)}, compiling aside."
    if not ladder.hardware.flops_per_second:
        yield "Times assume a usual speed. hardware.flops_per_second sets that of one core or chip."
    if ladder.sweep.extra_sizes and any(each.entry.state == "build" and not each.is_target for each in plan.runs):
        yield f"A budget whose minimum is not bracketed gets up to {ladder.sweep.extra_sizes} more runs."


def _run_row(planned: PlannedRun) -> Sequence[str]:
    run, candidate = planned.run, planned.run.candidate
    return (
        run.mixture,
        run.step.name.removeprefix("runs/") + " (target)" * planned.is_target + "*" * planned.is_provisional,
        str(candidate.model_config.hidden_dim),
        str(candidate.model_config.num_layers),
        f"{candidate.params:,}",
        f"{candidate.tokens:,}",
        str(candidate.batch_size),
        f"{candidate.optimizer_config.learning_rate:.3g}",
        slice_name(run.step.resources) or str(run.step.resources),
        _duration(planned.seconds),
        planned.entry.state,
    )


def _source_row(source: PlannedSource) -> Sequence[str]:
    epochs = f"{source.tokens / source.available_tokens:.3g}" if source.available_tokens else "not tokenized yet"
    return source.mixture, source.name, f"{source.share:.1%}", f"{source.tokens:,.0f}", epochs


def _duration(seconds: float) -> str:
    units = ("days", 86400), ("h", 3600), ("min", 60)
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {unit}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Columns that never wrap or cut a figure short, whatever the terminal's width, and then an empty line."""
    lines = [header, *rows]
    if len(lines) > 1:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        yield ""
