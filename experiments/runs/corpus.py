"""The steps from text to token caches."""

from collections.abc import Mapping
from copy import copy
from dataclasses import fields, replace
from typing import Any, Self

from marin_data import (
    CleanConfig,
    Cleaned,
    HubDataset,
    HubDatasetConfig,
    LearnTokenizerConfig,
    LearntTokenizer,
    TextSource,
    TokenizeConfig,
    TokenizedCache,
    fetch_dataset,
    learn_tokenizer,
    tokenize,
    vocabulary_size,
)
from marin_steps import ArtifactStep, Resources, StepContext, current_step

from experiments.errors import LadderError, suggestion
from experiments.offline.byte_tokenizer import byte_tokenizer_step
from experiments.offline.installed_text import installed_text_step
from experiments.runs.cleaning import Cleaning, CleanText, clean_text
from experiments.runs.sources import Source, Tokenizer
from experiments.tasks import Task

# marin-data reads these, where they lie beside a tokenizer.json.
_BESIDE_A_TOKENIZER = ["tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja"]


class Corpus:
    """Sources under one tokenizer, by default one token for each byte. Making one reads nothing.

    Args:
        weights: How a tokenizer that is learnt samples the sources. By default their own weights, or else evenly.
        tokenizer_name: Its name in the store, where there are several from files.
        tokenizer_step: What gives the tokenizer's files, if not its settings: a base model's.
        cores: For cleaning or tokenizing one source.
        tasks: Those that a source may be cleaned `against`.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        tokenizer: Tokenizer | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        tokenizer_name: str = "own",
        tokenizer_step: ArtifactStep[Any] | None = None,
        cores: int = 1,
        tasks: Mapping[str, Task] | None = None,
    ) -> None:
        self.sources, self.settings = dict(sources), tokenizer or Tokenizer()
        self.texts = {name: _text_step(name, source) for name, source in sources.items()}
        self.held_out = {
            name: ArtifactStep.adopt(f"held-out/{name}", self.texts[name].version, source.validation_path)
            for name, source in sources.items()
            if source.validation_path
        }
        own = {name: source.weight for name, source in sources.items() if source.weight}
        weights = weights or own or dict.fromkeys(sources, 1.0)
        self.tokenizer = tokenizer_step or self._tokenizer_step(tokenizer_name, weights)
        self._resources = Resources(cpus=cores)
        # All of a task's items, so that how it is scored does not change what is trained on.
        self._tasks = {name: replace(task, limit=None, shots=0, examples=None) for name, task in (tasks or {}).items()}
        self._make_caches()

    def cleaned(self, cleanings: Mapping[str, Cleaning | None]) -> Self:
        """The same text and tokenizer, with these in place of the sources' own `clean`."""
        other = copy(self)
        changed = {name: self.sources[name].model_copy(update={"clean": own}) for name, own in cleanings.items()}
        other.sources = self.sources | changed
        other._make_caches()
        return other

    @property
    def vocab_size(self) -> int:
        """The model's. It reads the tokenizer unless the settings give the size."""
        return self.settings.vocab_size or self.settings.own_size or vocabulary_size(self.tokenizer.path())

    def vocab_size_step(self) -> ArtifactStep[int]:
        """It is stored, so that a finished ladder needs neither the tokenizer's file nor a network."""
        tokenizer = self.tokenizer
        return ArtifactStep("vocabulary", "1", vocabulary_size, lambda ctx: ctx.artifact_path(tokenizer), quiet=True)

    def token_count_step(self, source: str) -> ArtifactStep[int]:
        """The source's training tokens. They are stored, so that a finished ladder does not need its caches."""
        cache = self.caches[source]
        return ArtifactStep(
            f"token-counts/{source}", "1", count_tokens, lambda ctx: ctx.artifact_path(cache), quiet=True
        )

    def text(self, ctx: StepContext, name: str) -> TextSource:
        held_out = ctx.artifact_path(self.held_out[name]) if name in self.held_out else None
        return self.sources[name].text(ctx.artifact_path(self.texts[name]), held_out)

    def _make_caches(self) -> None:
        self.cleanings = {name: self._cleaning_step(name, s.clean) for name, s in self.sources.items() if s.clean}
        self.caches = {name: self._cache_step(name) for name in self.sources}

    def _cleaning_step(self, name: str, cleaning: Cleaning) -> ArtifactStep[Cleaned]:
        known = sorted({*self.sources, *self._tasks})
        for other in sorted(set(cleaning.against).difference(known)):
            raise LadderError(f"clean.against: there is no source or task {other!r}. {suggestion(other, known)}")
        sources = sorted((self.sources.keys() & cleaning.against) - {name})
        tasks = sorted(self._tasks.keys() & cleaning.against)

        def build_config(ctx: StepContext) -> CleanText:
            return CleanText(
                self.text(ctx, name),
                ctx.output_path,
                cleaning.dedup,
                cleaning.filter,
                cleaning.filter_code,
                {other: self.text(ctx, other) for other in sources},
                {other: self._tasks[other].pinned for other in tasks},
                self.sources[name].shard_bytes or CleanConfig.shard_bytes,
            )

        return self._step("cleaned", name, clean_text, build_config)

    def _cache_step(self, name: str) -> ArtifactStep[None]:
        """Cleaned text has the raw text's name and version, from which a mixture derives the order of its rows."""

        def build_config(ctx: StepContext) -> TokenizeConfig:
            text = self.text(ctx, name)
            if name in self.cleanings:
                text = CleanConfig(text, ctx.artifact_path(self.cleanings[name])).cleaned_source
            return TokenizeConfig(
                cache_path=ctx.output_path,
                tokenizer=ctx.artifact_path(self.tokenizer),
                eos_token=self.settings.eos_token,
                add_bos=self.settings.add_bos,
                **{field.name: getattr(text, field.name) for field in fields(text)},
                **self.sources[name].model_dump(include={"shard_bytes"}, exclude_none=True),
            )

        return self._step("tokens", name, build_cache, build_config)

    def _step(self, kind: str, name: str, run: Any, build_config: Any) -> ArtifactStep[Any]:
        version = self.texts[name].version
        return ArtifactStep(f"{kind}/{name}", version, run, build_config, resources=self._resources, resumable=True)

    def _tokenizer_step(self, name: str, weights: Mapping[str, float]) -> ArtifactStep[Any]:
        settings = self.settings
        if settings.train:
            return self._learning_step(settings.train, {source: weight for source, weight in weights.items() if weight})
        if settings.hub:
            name, location = settings.hub, f"hf://{settings.hub}/tokenizer.json"
        elif settings.path:
            location = settings.path
        else:
            return byte_tokenizer_step()
        return ArtifactStep.adopt(f"tokenizers/{name}", settings.version, location, beside=_BESIDE_A_TOKENIZER)

    def _learning_step(self, size: int, weights: Mapping[str, float]) -> ArtifactStep[LearntTokenizer]:
        """It learns from the raw text, so that variants which differ only in cleaning share it."""

        def build_config(ctx: StepContext) -> LearnTokenizerConfig:
            texts = {name: self.text(ctx, name) for name in weights}
            return LearnTokenizerConfig(texts, weights, size, ctx.output_path)

        return ArtifactStep(f"tokenizers/learnt-{size}", self.settings.version, learn_tokenizer, build_config)


def build_cache(config: TokenizeConfig) -> None:
    tokenize(config, current_step().executor(), progress=current_step().progress)


def count_tokens(cache: str) -> int:
    return TokenizedCache(cache).num_tokens("train")


def hub_config(source: Source, folder: str) -> HubDatasetConfig:
    choice = source.model_dump(include={"subset", "split", "revision", "max_bytes", "files"})
    return HubDatasetConfig(str(source.hub), folder, **choice)


def _text_step(name: str, source: Source) -> ArtifactStep[Any]:
    if source.installed:
        return installed_text_step(source.installed.partition("/")[0])
    if source.hub:
        fetching: ArtifactStep[HubDataset] = ArtifactStep(
            f"text/{name}", source.version, fetch_dataset, lambda ctx: hub_config(source, ctx.output_path)
        )
        return fetching
    return ArtifactStep.adopt(f"text/{name}", source.version, str(source.path), files=source.files)
