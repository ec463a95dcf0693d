"""The step that finds scored text in the training text, so that it can be left out of the scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from marin_data import Cleaned, Leaks, ScoredSource, find_leaks
from marin_steps import ArtifactStep, Resources, StepContext, current_step

from experiments.errors import LadderError
from experiments.runs.mixture import Mixture
from experiments.runs.scoring import ALL, Scoring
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
    dropped: dict[str, list[tuple[int, ...]]] | None = field(default=None, metadata={"fingerprint": "unless_default"})
    """For each cleaning of a scored source, the held-out documents that it would drop."""


def leaks_step(
    mixtures: Sequence[Mixture], scoring: Scoring, sources: Sequence[str], searches: bool = True, cores: int = 1
) -> ArtifactStep[dict[str, Leaks]]:
    """One pass over all that the mixtures train on. Unless it `searches`, it only counts the `sources` and tasks."""
    training = _training_caches(mixtures) if searches else {}
    caches, settings = mixtures[0].corpus.caches, mixtures[0].corpus.sources
    cleanings: dict[str, list[ArtifactStep[Cleaned]]] = {}
    for corpus in dict.fromkeys(each.corpus for each in mixtures):
        for name, cleaning in corpus.cleanings.items():
            # Whoever names a `validation_path` has chosen the text to score.
            if name in scoring.held_out and not settings[name].validation_path:
                cleanings.setdefault(name, []).append(cleaning)

    def scored(ctx: StepContext, name: str) -> ScoredSource:
        is_held_out = name in scoring.held_out
        return ScoredSource(ctx.artifact_path(caches[name]), held_out=is_held_out, max_bytes=scoring.max_bytes)

    def build_config(ctx: StepContext) -> FindLeaks:
        dropped = {name: [ctx.resolved(each).held_out_dropped for each in own] for name, own in cleanings.items()}
        return FindLeaks(
            {name: ctx.artifact_path(cache) for name, cache in sorted(training.items())},
            {name: scored(ctx, name) for name in sources},
            {name: task.pinned for name, task in sorted(scoring.tasks.items())},
            dropped or None,
        )

    return ArtifactStep("leaks", "1", look_for_leaks, build_config, resources=Resources(cpus=cores), quiet=True)


def _training_caches(mixtures: Sequence[Mixture]) -> dict[str, ArtifactStep[None]]:
    """Each text once, under the first tokenizer that has it. A source's raw text holds that of all its cleanings."""
    by_source: dict[str, dict[ArtifactStep[Cleaned] | None, ArtifactStep[None]]] = {}
    for each in mixtures:
        for name in each.sources:
            by_source.setdefault(name, {}).setdefault(each.corpus.cleanings.get(name), each.corpus.caches[name])
    return {
        f"{name} ({number})" if number > 1 else name: cache
        for name, caches in by_source.items()
        for number, cache in enumerate([caches[None]] if None in caches else caches.values(), 1)
    }


def look_for_leaks(config: FindLeaks) -> dict[str, Leaks]:
    """Of a cleaned source, it gives the documents that every cleaning keeps, and under `ALL` the leaks among all."""
    here, scored = current_step(), dict(config.scored)
    dropped = {name: sorted(set().union(*own)) for name, own in (config.dropped or {}).items()}
    for name, indices in dropped.items():
        scored |= {ALL + name: scored[name], name: replace(scored[name], leave_out=indices)}
    items = {name: [item.own_text for item in read_task(task)] for name, task in config.tasks.items()}
    report = find_leaks(config.training, scored, items, here.executor(), here.progress)
    found = report.sources
    for name, indices in dropped.items():
        found[name] = replace(found[name], left_out=tuple(sorted({*found[name].left_out, *indices})))
    return found | {TASKS + name: leaks for name, leaks in report.texts.items()}


def require_enough_left(found: Mapping[str, Leaks]) -> None:
    problems = [
        _task_problem(name.removeprefix(TASKS), leaks) if name.startswith(TASKS) else _source_problem(name, found)
        for name, leaks in found.items()
        if not name.startswith(ALL)
    ]
    if any(problems):
        raise LadderError("\n".join(filter(None, problems)))


def _source_problem(name: str, found: Mapping[str, Leaks]) -> str | None:
    leaks, among_all = found[name], found.get(ALL + name, found[name])
    has_several = leaks.scored >= _FEWEST_DOCUMENTS and leaks.scored_bytes >= _FEWEST_BYTES
    if has_several or leaks.scored_bytes >= _ENOUGH_BYTES:
        return None
    if dropped := among_all.scored - leaks.scored:
        finding = (
            f"`clean` would drop {dropped:,} of its held-out documents, which leaves too little to measure a score"
        )
    elif among_all.left_out:
        finding = f"{_leaked(among_all, 'document')}, which leaves too little to measure a score"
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
