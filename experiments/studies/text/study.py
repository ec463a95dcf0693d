"""Tokenizing the sources, counting their tokens, and finding the scored text that stands in the training text."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from marin_data import Leaks

from experiments.errors import LadderError
from experiments.runs import Corpus, Lab, Measured, Mixture, Round, Rounds, Variant
from experiments.runs.leaks import TASKS
from experiments.runs.migrated import UNCHECKED
from experiments.studies.sections import Row, Section, table, warnings_section
from experiments.studies.study import State, Study


@dataclass(frozen=True)
class TextResult:
    leaks: Mapping[str, Leaks] | None
    """None where the scores of a migrated store were kept as they are."""
    was_searched: bool
    bytes_per_token: Mapping[str, Mapping[str, float]]
    """In each source, for each tokenizer that was learnt."""
    measured: tuple[Measured, ...] = ()

    def as_json(self) -> dict[str, Any]:
        found = (self.leaks or {}) if self.was_searched else {}
        return {
            "leaked": {
                _own_name(name, found): {
                    "scored": leaks.scored,
                    "left_out": len(leaks.left_out),
                    "examples": [{"text": each.text, "found_in": each.source} for each in leaks.examples],
                }
                for name, leaks in found.items()
            },
            "bytes_per_token": self.bytes_per_token,
            "warnings": [UNCHECKED] if self.leaks is None else [],
        }

    def sections(self) -> Iterator[Section]:
        if self.leaks is None:
            yield from warnings_section([UNCHECKED])
        elif rows := [_leak_row(name, leaks) for name, leaks in self.leaks.items() if leaks.left_out]:
            text = "These held-out documents and task items largely stand in the training text, so they are not scored."
            yield Section("result", "Left out of the scores", text, table=table(rows))
        ratios = [
            {"Tokenizer": name, "Source": source, "Bytes per token": f"{ratio:.2f}"}
            for name, by_source in sorted(self.bytes_per_token.items())
            for source, ratio in sorted(by_source.items())
        ]
        if ratios:
            yield Section("result", "Learnt tokenizers", table=table(ratios))


class PrepareText(Study[bool]):
    """Its setting says whether to look for leaks."""

    table = "count_overlap"
    json_if_not_asked: ClassVar = {"leaked": {}, "bytes_per_token": {}}

    def is_asked(self, state: State) -> bool:
        """A forecast from a table of finished runs needs no text."""
        return not state.scope.sweep.table or (state.scope.trains_targets and bool(state.scope.targets))

    def check(self, state: State) -> None:
        """The search keeps within `max_epochs` by itself, so this is about the weights that the file gives."""
        problems: dict[str, str] = {}
        for variant in state.variants:
            problems = _excess_epochs(state, variant) | problems
        if problems:
            raise LadderError("\n".join(problems.values()))

    def rounds(self, lab: Lab, state: State) -> Rounds[State]:
        scoring = state.variants[0].scoring
        corpora = list(dict.fromkeys(variant.data.corpus for variant in state.variants))
        trained = [name for name in corpora[0].sources if name not in scoring.whole]
        counts = {corpus: {name: corpus.token_count_step(name) for name in trained} for corpus in corpora}
        steps = [step for by_source in counts.values() for step in by_source.values()]
        steps += [corpus.vocab_size_step() for corpus in corpora if not corpus.settings.own_size]
        yield Round("Tokenize", arithmetic=steps)
        source_tokens = {
            corpus: {name: _limited(corpus, name, lab.result(step)) for name, step in by_source.items()}
            for corpus, by_source in counts.items()
        }

        # Variants compare only on the same documents, so what any of them may train on is left out for all.
        everything = Mixture(corpora[0], dict.fromkeys(trained, 1))
        leaks = yield from lab.finding_leaks([everything], scoring, looks=self.settings)
        variants = tuple(replace(variant, scoring=scoring.without(leaks or {})) for variant in state.variants)
        learnt = [corpus.tokenizer for corpus in corpora if corpus.settings.train and lab.is_finished(corpus.tokenizer)]
        result = TextResult(leaks, self.settings, {step.name: lab.result(step).bytes_per_token for step in learnt})
        return state.adding(result, variants=variants, source_tokens=source_tokens)


def _limited(corpus: Corpus, source: str, tokens: int) -> int:
    return min(tokens, corpus.sources[source].unique_tokens or tokens)


def _excess_epochs(state: State, variant: Variant) -> dict[str, str]:
    sources, available = variant.data.corpus.sources, state.available(variant)
    if not any(source.max_epochs for source in sources.values()):
        return {}
    tokens, problems = state.scope.longest_tokens(variant), {}
    for name, share in variant.data.shares.items():
        limit = sources[name].max_epochs or math.inf
        if name in available and (epochs := share * tokens / max(1, available[name])) > limit:
            problems[name] = (
                f"sources.{name}.max_epochs: the weights of {variant.name!r} read it at least {epochs:,.3g} times in "
                f"{tokens:,.0f} tokens, and the limit is {limit:g}. Lower its weight, add text, or raise the limit."
            )
    return problems


def _own_name(name: str, every: Mapping[str, Leaks]) -> str:
    """A task keeps its prefix only where a source has its name."""
    bare = name.removeprefix(TASKS)
    return name if bare in every else bare


def _leak_row(name: str, leaks: Leaks) -> Row:
    first = leaks.examples[0]
    return {
        "Source or task": name,
        "Left out": f"{len(leaks.left_out):,}",
        "Scored": f"{leaks.scored:,}",
        "For example": repr(first.text[:50]),
        "Found in": first.source,
    }
