"""From a ladder file to the arms that it compares: its variants, or else its mixtures."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from marin_scaling import ScalingFit

from experiments.errors import LadderError
from experiments.runs import Arm, Corpus, Mixture, Scoring, Tokenizer
from experiments.studies.variants.settings import Variant
from experiments.workflow.settings import FOUND, GIVEN, Ladder

# `validation_rows` becomes a number of bytes where tokenizers differ. This is about what a subword token holds.
_BYTES_IN_A_TOKEN = 4


class Arms:
    """`vocab_size` gives a corpus's, where there is a quicker way than to read its tokenizer."""

    def __init__(self, ladder: Ladder, vocab_size: Callable[[Corpus], int] = lambda corpus: corpus.vocab_size) -> None:
        self._ladder = ladder
        mixtures = [*ladder.weights]
        if ladder.search:
            mixtures.insert(1, FOUND)
        self.variants = ladder.variants or {name: Variant(mixture=name) for name in mixtures}
        self.corpora: dict[Tokenizer, Corpus] = {}
        for name, variant in self.variants.items():
            self._add_corpus(variant.tokenizer_over(ladder.tokenizer), name)
        self._sizes = {settings: vocab_size(corpus) for settings, corpus in self.corpora.items()}

    def mixture_of(self, name: str) -> str:
        default = FOUND if self._ladder.search else next(iter(self._ladder.weights))
        return self.variants[name].mixture or default

    def make(self, found: Mapping[str, float] | None = None) -> list[Arm]:
        """The first is the baseline. Until the search has `found` its weights, the given ones stand in."""
        weights: dict[str, Mapping[str, float]] = dict(self._ladder.weights)
        if self._ladder.search:
            weights[FOUND] = found or weights[GIVEN]
        return [self._arm(name, weights[self.mixture_of(name)]) for name in self.variants]

    def given(self) -> Arm:
        """The baseline on the sources' own weights, which a search starts from."""
        return self._arm(next(iter(self.variants)), self._ladder.weights[GIVEN])

    @contextmanager
    def blaming(self, name: str, table: str = "") -> Iterator[None]:
        """Makes an error name the variant that it is about, or else `table`."""
        try:
            yield
        except LadderError as error:
            raise LadderError(f"variants.{name}: {error}" if self._ladder.variants else f"{table}{error}") from error

    def _add_corpus(self, tokenizer: Tokenizer, variant: str) -> None:
        if tokenizer in self.corpora:
            return
        ladder = self._ladder
        used = {*ladder.trained, *ladder.scored}
        self.corpora[tokenizer] = Corpus(
            {name: source for name, source in ladder.sources.items() if name in used},
            tokenizer,
            weights=_mean_shares(list(ladder.weights.values())),
            tokenizer_name="own" if tokenizer.path == ladder.tokenizer.path else f"variants/{variant}",
            cores=max(1, ladder.hardware.local_cores // len(used)),
        )

    def _arm(self, name: str, weights: Mapping[str, float]) -> Arm:
        ladder, variant = self._ladder, self.variants[name]
        tokenizer = variant.tokenizer_over(ladder.tokenizer)
        corpus = self.corpora[tokenizer]
        with self.blaming(name, "recipe."):
            recipe = variant.laid_over(ladder.recipe).recipe(self._sizes[tokenizer])
            recipe.check()
        if expected := ladder.sweep.expected:
            recipe = replace(recipe, expected=ScalingFit(expected.alpha, expected.A))

        def of_corpus(weights: Mapping[str, float]) -> dict[str, float]:
            return {source: weight for source, weight in weights.items() if source in corpus.sources}

        stages = ladder.stages if variant.stages is None else variant.stages
        data = Mixture(corpus, of_corpus(weights), {stage.at: of_corpus(stage.weights) for stage in stages})
        return Arm(name, data, recipe, self._scoring)

    @cached_property
    def _scoring(self) -> Scoring:
        """Arms compare only if all are scored on the same documents, whether or not they train on a source."""
        ladder, rows = self._ladder, self._ladder.validation_rows
        seq_lens = [variant.laid_over(ladder.recipe).row_length for variant in self.variants.values()]
        rows_differ = len(self.corpora) > 1 or len(set(seq_lens)) > 1
        return Scoring(
            ladder.scored,
            rows=rows,
            max_bytes=rows * seq_lens[0] * _BYTES_IN_A_TOKEN if rows and rows_differ else None,
            whole=set(ladder.scored) - set(ladder.trained),
            tasks={name: file.task() for name, file in ladder.tasks.items()},
            metric=ladder.metric,
        )


def _mean_shares(mixtures: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """So that a tokenizer which is learnt favours none of the mixtures."""
    names = sorted({name for weights in mixtures for name in weights})
    totals = [math.fsum(weights.values()) for weights in mixtures]
    return {
        name: round(fmean(weights.get(name, 0) / total for weights, total in zip(mixtures, totals, strict=True)), 12)
        for name in names
    }
