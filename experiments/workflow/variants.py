"""From a ladder file to the variants that it compares: its [variants], or else its mixtures."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from marin_scaling import ScalingFit

from experiments.runs import Corpus, Mixture, Scoring, Tokenizer, Variant
from experiments.studies.mixture.study import FOUND, GIVEN
from experiments.studies.scope import Scope
from experiments.studies.study import State
from experiments.studies.variants.settings import VariantTable
from experiments.workflow.settings import Ladder

# `validation_rows` becomes a number of bytes where tokenizers differ. This is about what a subword token holds.
_BYTES_IN_A_TOKEN = 4


def first_state(
    ladder: Ladder, vocab_size: Callable[[Corpus], int] = lambda corpus: corpus.vocab_size, trains_targets: bool = True
) -> State:
    """What the first study starts from. `vocab_size` may know a quicker way than to read the tokenizer."""
    tables = variant_tables(ladder)
    budgets = [] if ladder.sweep.table else ladder.budgets
    asked = budgets, ladder.sweep, ladder.targets, ladder.seeds, ladder.hardware
    scope = Scope(*asked, len(tables), has_variant_tables=bool(ladder.variants), trains_targets=trains_targets)
    corpora = _corpora(ladder, tables)
    vocab_sizes = {tokenizer: vocab_size(corpus) for tokenizer, corpus in corpora.items()}
    scoring = _scoring(ladder, tables, len(corpora))
    variants = []
    for name, own in tables.items():
        tokenizer = own.tokenizer_over(ladder.tokenizer)
        with scope.naming(name, otherwise="recipe."):
            recipe = own.laid_over(ladder.recipe).recipe(vocab_sizes[tokenizer])
            recipe.check()
        if expected := ladder.sweep.expected:
            recipe = replace(recipe, expected=ScalingFit(expected.alpha, expected.A))
        corpus = corpora[tokenizer]
        if "clean" in own.model_fields_set:
            with scope.naming(name):
                corpus = corpus.cleaned(dict.fromkeys(ladder.trained, own.clean))
        mixture = own.mixture or (FOUND if ladder.search else next(iter(ladder.weights)))
        variants.append(Variant(name, _data(ladder, own, mixture, corpus), recipe, scoring, mixture))
    return State(scope, tuple(variants))


def variant_tables(ladder: Ladder) -> dict[str, VariantTable]:
    mixtures = [*ladder.weights]
    if ladder.search:
        mixtures.insert(1, FOUND)
    return ladder.variants or {name: VariantTable(mixture=name) for name in mixtures}


def _corpora(ladder: Ladder, tables: Mapping[str, VariantTable]) -> dict[Tokenizer, Corpus]:
    used = {*ladder.trained, *ladder.scored}
    corpora = {}
    for name, own in tables.items():
        if (tokenizer := own.tokenizer_over(ladder.tokenizer)) not in corpora:
            corpora[tokenizer] = Corpus(
                {key: source for key, source in ladder.sources.items() if key in used | ladder.cleaned_against},
                tokenizer,
                weights=_mean_shares(list(ladder.weights.values())),
                tokenizer_name="own" if tokenizer.path == ladder.tokenizer.path else f"variants/{name}",
                cores=max(1, ladder.hardware.local_cores // len(used)),
                tasks={task: file.task() for task, file in ladder.tasks.items()},
            )
    return corpora


def _data(ladder: Ladder, own: VariantTable, mixture: str, corpus: Corpus) -> Mixture:
    def of_corpus(weights: Mapping[str, float]) -> dict[str, float]:
        return {source: weight for source, weight in weights.items() if source in corpus.sources}

    # Until the search has found its weights, the given ones stand in.
    weights = ladder.weights[GIVEN if ladder.search and mixture == FOUND else mixture]
    stages = ladder.stages if own.stages is None else own.stages
    return Mixture(corpus, of_corpus(weights), {stage.at: of_corpus(stage.weights) for stage in stages})


def _scoring(ladder: Ladder, tables: Mapping[str, VariantTable], tokenizers: int) -> Scoring:
    """Variants compare only if all are scored on the same documents, whether or not they train on a source."""
    rows = ladder.validation_rows
    seq_lens = [own.laid_over(ladder.recipe).row_length for own in tables.values()]
    rows_differ = tokenizers > 1 or len(set(seq_lens)) > 1
    return Scoring(
        ladder.scored,
        rows=rows,
        max_bytes=rows * seq_lens[0] * _BYTES_IN_A_TOKEN if rows and rows_differ else None,
        whole=set(ladder.sources) - set(ladder.trained),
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
