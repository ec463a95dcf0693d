"""The step that finds scored text in the training text, so that it can be left out of the scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from marin_data import Leaks, ScoredSource, find_leaks
from marin_steps import ArtifactStep, StepContext, current_step

from experiments.errors import LadderError
from experiments.runs.mixture import Mixture
from experiments.runs.scoring import Scoring
from experiments.tasks import PinnedTask, read_task
from experiments.wording import counted

TASKS = "tasks/"
"""What stands before a task's name, to tell it from a source's."""

# A score needs several documents, or else one long one.
_FEWEST_DOCUMENTS, _FEWEST_BYTES, _ENOUGH_BYTES = 5, 100, 1000


@dataclass(frozen=True)
class FindLeaks:
    training: dict[str, str]
    scored: dict[str, ScoredSource]
    tasks: dict[str, PinnedTask]


def leaks_step(mixtures: Sequence[Mixture], scoring: Scoring, looks: bool = True) -> ArtifactStep[dict[str, Leaks]]:
    """One pass over all that the mixtures train on. Unless it `looks`, it only counts what is scored."""
    # A source is read once, under the first tokenizer that has it.
    training = {name: each.corpus.caches[name] for each in reversed(mixtures) for name in each.sources if looks}
    caches = mixtures[0].corpus.caches

    def scored(ctx: StepContext, name: str) -> ScoredSource:
        is_held_out = name in scoring.held_out
        return ScoredSource(ctx.artifact_path(caches[name]), held_out=is_held_out, max_bytes=scoring.max_bytes)

    def build_config(ctx: StepContext) -> FindLeaks:
        return FindLeaks(
            {name: ctx.artifact_path(cache) for name, cache in sorted(training.items())},
            {name: scored(ctx, name) for name in scoring.sources},
            {name: task.pinned for name, task in sorted(scoring.tasks.items())},
        )

    return ArtifactStep("leaks", "1", look_for_leaks, build_config, quiet=True)


def look_for_leaks(config: FindLeaks) -> dict[str, Leaks]:
    here = current_step()
    items = {name: [item.own_text for item in read_task(task)] for name, task in config.tasks.items()}
    report = find_leaks(config.training, config.scored, items, here.executor(), here.progress)
    return report.sources | {TASKS + name: leaks for name, leaks in report.texts.items()}


def require_enough_left(found: Mapping[str, Leaks]) -> None:
    problems = [
        _task_problem(name.removeprefix(TASKS), leaks) if name.startswith(TASKS) else _source_problem(name, leaks)
        for name, leaks in found.items()
    ]
    if any(problems):
        raise LadderError("\n".join(filter(None, problems)))


def _source_problem(name: str, leaks: Leaks) -> str | None:
    has_several = leaks.scored >= _FEWEST_DOCUMENTS and leaks.scored_bytes >= _FEWEST_BYTES
    if has_several or leaks.scored_bytes >= _ENOUGH_BYTES:
        return None
    if leaks.left_out:
        finding = f"{_leaked(leaks, 'document')}, which leaves too little to measure a score"
    elif leaks.scored:
        finding = (
            f"{counted(leaks.scored, 'document')} of {leaks.scored_bytes:,} bytes is too little to measure a score"
        )
    else:
        finding = "none of its documents is held out to score it on"
    return (
        f"sources.{name}: {finding}. Raise its `validation_share`, give it a `validation_path` of other text, or list "
        "other sources under `validation`."
    )


def _task_problem(name: str, leaks: Leaks) -> str | None:
    if not leaks.left_out or leaks.scored >= _FEWEST_DOCUMENTS:
        return None
    return f"tasks.{name}: {_leaked(leaks, 'item')}. Take them out of that text, or remove the task."


def _leaked(leaks: Leaks, noun: str) -> str:
    total, first = len(leaks.left_out) + leaks.scored, leaks.examples[0]
    return (
        f"the training text holds {len(leaks.left_out):,} of its {counted(total, f'scored {noun}')}, such as "
        f"{first.text[:60]!r} in {first.source}"
    )
