"""The steps from text to token caches."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from marin_data import (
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

from experiments.offline.byte_tokenizer import byte_tokenizer_step
from experiments.offline.installed_text import installed_text_step
from experiments.runs.sources import Source, Tokenizer

# marin-data reads these, where they lie beside a tokenizer.json.
_BESIDE_A_TOKENIZER = ["tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja"]


class Corpus:
    """Sources under one tokenizer, by default one token for each byte. Making one reads nothing.

    Args:
        weights: How a tokenizer that is learnt samples the sources. By default their own weights, or else evenly.
        tokenizer_name: Its name in the store, where there are several from files.
        cores: For tokenizing one source.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        tokenizer: Tokenizer | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        tokenizer_name: str = "own",
        cores: int = 1,
    ) -> None:
        self.sources, self.settings = dict(sources), tokenizer or Tokenizer()
        self.texts = {name: _text_step(name, source) for name, source in sources.items()}
        self.held_out = {
            name: ArtifactStep.adopt(f"held-out/{name}", self.texts[name].version, source.validation_path)
            for name, source in sources.items()
            if source.validation_path
        }
        own = {name: source.weight for name, source in sources.items() if source.weight}
        self.tokenizer = self._tokenizer_step(tokenizer_name, weights or own or dict.fromkeys(sources, 1.0))
        self.caches = {name: self._cache_step(name, Resources(cpus=cores)) for name in sources}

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

    def _text(self, ctx: StepContext, name: str) -> TextSource:
        held_out = ctx.artifact_path(self.held_out[name]) if name in self.held_out else None
        return self.sources[name].text(ctx.artifact_path(self.texts[name]), held_out)

    def _cache_step(self, name: str, resources: Resources) -> ArtifactStep[None]:
        def build_config(ctx: StepContext) -> TokenizeConfig:
            text = self._text(ctx, name)
            return TokenizeConfig(
                cache_path=ctx.output_path,
                tokenizer=ctx.artifact_path(self.tokenizer),
                eos_token=self.settings.eos_token,
                **{field.name: getattr(text, field.name) for field in fields(text)},
                **self.sources[name].model_dump(include={"shard_bytes"}, exclude_none=True),
            )

        version = self.texts[name].version
        return ArtifactStep(f"tokens/{name}", version, build_cache, build_config, resources=resources, resumable=True)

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
        def build_config(ctx: StepContext) -> LearnTokenizerConfig:
            texts = {name: self._text(ctx, name) for name in weights}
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
