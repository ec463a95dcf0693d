"""Cleaning and tokenizing the sources, counting their tokens, and finding scored text in the training text."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from marin_data import Cleaned, Leaks

from experiments.errors import LadderError
from experiments.runs import Corpus, Lab, Measured, Mixture, Round, Rounds, Variant
from experiments.runs.leaks import TASKS, require_enough_left
from experiments.runs.migrated import UNCHECKED
from experiments.runs.scoring import ALL
from experiments.studies.sections import Row, Section, table, warnings_section
from experiments.studies.study import State, Study
from experiments.wording import first_few

_SHOWN_CHARACTERS = 50
_REASONS = {"exact": "Exact copy", "near": "Near copy", "filter": "Filter", "against": "Against"}


@dataclass(frozen=True)
class TextResult:
    leaks: Mapping[str, Leaks]
    has_old_scores: bool
    """The scores of a migrated store were kept as they are."""
    was_searched: bool
    bytes_per_token: Mapping[str, Mapping[str, float]]
    """In each source, for each tokenizer that was learnt."""
    cleaned: Mapping[str, Mapping[str, Cleaned]]
    """By variant, and then by source."""
    measured: tuple[Measured, ...] = ()

    @property
    def _found(self) -> dict[str, tuple[Leaks, int]]:
        """The leaks among all that is held out, and how much is scored, which is less where a source is cleaned."""
        found = self.leaks
        names = (name for name in found if not name.startswith(ALL))
        return {name: (found.get(ALL + name, found[name]), found[name].scored) for name in names}

    def as_json(self) -> dict[str, Any]:
        found = self._found if self.was_searched else {}
        return {
            "leaked": {
                _own_name(name, found): {
                    "scored": scored,
                    "left_out": len(leaks.left_out),
                    **({"cleaned_out": leaks.scored - scored} if scored < leaks.scored else {}),
                    "examples": [{"text": each.text, "found_in": each.source} for each in leaks.examples],
                }
                for name, (leaks, scored) in found.items()
            },
            "cleaned": {
                variant: {source: _cleaned_json(result) for source, result in by_source.items()}
                for variant, by_source in self.cleaned.items()
            },
            "bytes_per_token": self.bytes_per_token,
            "warnings": [UNCHECKED] if self.has_old_scores else [],
        }

    def sections(self) -> Iterator[Section]:
        yield from _cleaning_sections(self.cleaned)
        if self.has_old_scores:
            yield from warnings_section([UNCHECKED])
        if rows := [_leak_row(name, *found) for name, found in self._found.items() if found[0].left_out]:
            text = "These held-out documents and task items are also in the training text, so they are not scored."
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
    json_if_not_asked: ClassVar = {"leaked": {}, "cleaned": {}, "bytes_per_token": {}}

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
        cleanings = [step.result_only() for corpus in corpora for step in corpus.cleanings.values()]
        yield Round("Clean and tokenize" if cleanings else "Tokenize", steps=cleanings, arithmetic=steps)
        source_tokens = {
            corpus: {name: _limited(corpus, name, lab.result(step)) for name, step in by_source.items()}
            for corpus, by_source in counts.items()
        }

        # Variants compare only on the same documents, so what any of them may train on is left out for all.
        everything = [Mixture(corpus, dict.fromkeys(trained, 1)) for corpus in corpora]
        leaks = yield from lab.finding_leaks(everything, scoring, searches=self.settings)
        require_enough_left(leaks)
        variants = tuple(replace(variant, scoring=scoring.without(leaks)) for variant in state.variants)
        learnt = [corpus.tokenizer for corpus in corpora if corpus.settings.train and lab.is_finished(corpus.tokenizer)]
        cleaned = {
            variant.name: {name: lab.result(step) for name, step in variant.data.corpus.cleanings.items()}
            for variant in variants
            if variant.data.corpus.cleanings
        }
        ratios = {step.name: lab.result(step).bytes_per_token for step in learnt}
        result = TextResult(leaks, lab.keeps_old_scores(everything[0], scoring), self.settings, ratios, cleaned)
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


def _own_name(name: str, every: Mapping[str, object]) -> str:
    """A task keeps its prefix only where a source has its name."""
    bare = name.removeprefix(TASKS)
    return name if bare in every else bare


def _cleaned_json(result: Cleaned) -> dict[str, Any]:
    return asdict(replace(result, held_out_dropped=())) | {"held_out_dropped": len(result.held_out_dropped)}


def _cleaning_sections(cleaned: Mapping[str, Mapping[str, Cleaned]]) -> Iterator[Section]:
    counts: list[Row] = []
    samples: list[Row] = []
    for variant, source, result in ((v, source, r) for v, own in cleaned.items() for source, r in own.items()):
        users = [name for name, own in cleaned.items() if own.get(source) == result]
        if variant != users[0]:
            continue
        dropped = {_REASONS[reason]: f"{count:,}" for reason, count in result.dropped.items()}
        sizes = {"Documents": f"{result.documents:,}", "Kept": f"{result.kept:,}"}
        held_out = f"{len(result.held_out_dropped):,}"
        counts.append({"Source": source, "Variant": first_few(users), **sizes, **dropped, "Held out": held_out})
        samples += [
            {
                "Why": _REASONS[sample.reason],
                "Where": f"{source}: {sample.document.file}:{sample.document.line}",
                "Copy of": f"{sample.copy_of.file}:{sample.copy_of.line}" if sample.copy_of else "",
                "Text": _shortened(sample.document.text),
            }
            for sample in result.samples
        ]
    if counts:
        text = "The training documents that were dropped, by reason, and the held-out ones that would be."
        yield Section("result", "Cleaning", text, table=table(counts))
    if samples:
        yield Section("result", "Some of what cleaning dropped", table=table(samples))


def _leak_row(name: str, leaks: Leaks, scored: int) -> Row:
    first = leaks.examples[0]
    return {
        "Source or task": name,
        "Left out": f"{len(leaks.left_out):,}",
        "Scored": f"{scored:,}",
        "For example": _shortened(first.text),
        "Also in the source": first.source,
    }


def _shortened(text: str) -> str:
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}...")
