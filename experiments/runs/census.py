"""What the token caches hold: how much of each source there is, and how much scored text is also trained on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from marin_data import Overlap, TokenizedCache, overlap
from marin_steps import ArtifactStep, StepContext

from experiments.runs.corpus import Corpus
from experiments.runs.scoring import Scoring

CENSUS = "census"


@dataclass(frozen=True)
class CensusConfig:
    trained: dict[str, str]
    scored: dict[str, str]
    held_out: tuple[str, ...]
    counts_overlap: bool


@dataclass(frozen=True)
class Census:
    tokens: dict[str, int]
    """In the training documents of each source that is trained on."""
    overlaps: dict[str, Overlap]
    """For each scored source of which some documents are trained on."""
    with_none_held_out: tuple[str, ...]
    """Sources that are to be scored on their held-out documents, and have none."""

    def available(self, corpus: Corpus) -> dict[str, int]:
        """The tokens that a run may read of each source before it repeats any."""
        return {name: min(count, corpus.sources[name].unique_tokens or count) for name, count in self.tokens.items()}

    @property
    def notes(self) -> Iterator[str]:
        for name, found in self.overlaps.items():
            yield (
                f"{found.trained_on:,} of the {found.documents:,} documents that are scored in {name} are also among "
                f"the training documents of {', '.join(source for source, count in found.by_source.items() if count)}. "
                "Its score flatters the runs that read them."
            )


def census_step(corpus: Corpus, trained: Iterable[str], scoring: Scoring, counts_overlap: bool) -> ArtifactStep[Census]:
    trained = sorted(trained)

    def build_config(ctx: StepContext) -> CensusConfig:
        def paths(names: Iterable[str]) -> dict[str, str]:
            return {name: ctx.artifact_path(corpus.caches[name]) for name in names}

        return CensusConfig(paths(trained), paths(scoring.sources), scoring.held_out, counts_overlap)

    return ArtifactStep(CENSUS, "1", take_census, build_config)


def take_census(config: CensusConfig) -> Census:
    trained: Mapping[str, TokenizedCache] = {name: TokenizedCache(path) for name, path in config.trained.items()}
    overlaps = {
        name: overlap(TokenizedCache(path), trained, held_out=name in config.held_out)
        for name, path in sorted(config.scored.items())
        if config.counts_overlap
    }
    return Census(
        {name: cache.num_tokens("train") for name, cache in trained.items()},
        {name: found for name, found in overlaps.items() if found.trained_on},
        tuple(name for name in config.held_out if not TokenizedCache(config.scored[name]).num_tokens("validation")),
    )
