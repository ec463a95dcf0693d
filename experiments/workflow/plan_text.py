"""A plan, as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from experiments.runs.hardware import device_count, slice_name
from experiments.runs.staleness import stale_notes
from experiments.studies.sections import parameters
from experiments.wording import counted, first_few
from experiments.workflow.plan import Plan, PlannedRun, PlannedSource
from experiments.workflow.terminal import table_text


def plan_text(plan: Plan) -> Iterator[str]:
    mixtures_differ = len(set(plan.mixtures.values())) > 1

    def variant(label: str) -> str:
        return f"{label} ({plan.mixtures[label]})" if mixtures_differ and label in plan.mixtures else label

    whose = "Variant (mixture)" if mixtures_differ else "Variant" if plan.mixtures else "Mixture"
    header = (
        whose,
        "Run",
        "Width",
        "Layers",
        "Parameters",
        "Tokens",
        "Batch (rows)",
        "Rate",
        "Hardware",
        "Time",
        "State",
    )
    yield from table_text([header, *((variant(each.run.label), *_run_row(each)) for each in plan.runs)])
    if any(each.is_provisional for each in plan.runs):
        yield "* The run that the recipe expects. Results that are still to come decide the real one.\n"
    source_header = whose, "Source", "Share", "Tokens in the longest run", "Epochs"
    yield from table_text([source_header, *((variant(each.variant), *_source_row(each)) for each in plan.sources)])
    yield from table_text([("Other step", "State"), *((f"{e.name}@{e.version}", e.state) for e in plan.other_steps)])
    yield from _reasons(plan)
    if plan.missing:
        yield "\n    ".join(["Not found:", *plan.missing, ""])

    to_train = [each for each in plan.runs if each.entry.state == "build"]
    if len(to_train) < len(plan.runs):
        yield f"{counted(len(plan.runs), 'run')}, {sum(each.flops for each in plan.runs):.3g} FLOPs in all."
    if to_train:
        flops = sum(each.flops for each in to_train)
        yield f"{len(to_train)} to train, {flops:.3g} FLOPs: about {_duration(plan.seconds)}, compiling aside."
    else:
        yield "Nothing is left to train."
    if to_train and plan.price_per_hour:
        yield _cost(to_train, plan.price_per_hour)
    if to_train and not plan.is_timed:
        yield "Times assume a usual speed. `delphi check` measures yours."
    yield from plan.notes


def _cost(runs: Sequence[PlannedRun], price: float) -> str:
    hours = sum(each.seconds * device_count(each.resources) for each in runs) / 3600
    resources = runs[-1].resources
    unit = "chip" if resources.tpu_chips else "GPU" if resources.gpus else "core"
    shown_hours, cost = (f"{value:,.2f}" if value >= 1 else f"{value:.2g}" for value in (hours, hours * price))
    return f"That is about {shown_hours} {unit}-hours, which cost {cost} at {price:g} an hour."


def _reasons(plan: Plan) -> Iterator[str]:
    entries = [*plan.other_steps, *plan.scoring_steps, *(each.entry for each in plan.runs)]
    yield from (f"Warning: {note}\n" for note in stale_notes(entry for entry in entries if entry.state == "stale"))
    explained = defaultdict(list)
    for entry in (*plan.other_steps, *(each.entry for each in plan.runs)):
        if entry.state == "build" and entry.reasons not in (("never built",), ("not pinned yet",)):
            explained[entry.reasons].append(entry.name)
    for reasons, names in explained.items():
        yield "\n    ".join([f"To build: {first_few(list(dict.fromkeys(names)))}", *reasons, ""])
    if count := sum(entry.state == "build" for entry in plan.scoring_steps):
        yield f"{count} of {len(plan.scoring_steps)} scoring steps are to build."


def _run_row(planned: PlannedRun) -> Sequence[str]:
    run = planned.run
    name = run.name if planned.role == "sweep" else f"{run.name} ({planned.role})"
    return (
        f"{name}*" if planned.is_provisional else name,
        str(run.width),
        str(run.model.num_layers),
        parameters(run),
        f"{run.tokens:,}",
        str(run.batch_size),
        f"{run.learning_rate:.3g}" if run.learning_rate else "",
        slice_name(planned.resources) or str(planned.resources),
        _duration(planned.seconds),
        planned.entry.state,
    )


def _source_row(source: PlannedSource) -> Sequence[str]:
    epochs = f"{source.tokens / source.available_tokens:.3g}" if source.available_tokens else "not tokenized yet"
    return source.name, f"{source.share:.1%}", f"{source.tokens:,.0f}", epochs


def _duration(seconds: float) -> str:
    units = ("days", 86400), ("h", 3600), ("min", 60)
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {unit}"
