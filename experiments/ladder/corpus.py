"""The steps from a ladder's text to its token caches."""

import glob
from typing import Any

from marin_data import LmDataConfig, TokenizeConfig, mixture, tokenize, vocabulary_size
from marin_steps import ArtifactStep, Resources, StepContext, current_step

from experiments.errors import LadderError
from experiments.ladder.hardware import local_cores
from experiments.ladder.settings import Ladder, Source, Tokenizer
from experiments.offline import byte_tokenizer
from experiments.offline.installed_text import installed_text_step


class Corpus:
    """Making one reads no text. It reads the tokenizer only if the ladder does not give its size."""

    def __init__(self, ladder: Ladder) -> None:
        self._ladder = ladder
        self.tokenizer = _tokenizer_step(ladder.tokenizer)
        self.vocab_size = _vocab_size(ladder.tokenizer, self.tokenizer)
        self.inputs: list[ArtifactStep[Any]] = [self.tokenizer]
        used = [name for name in ladder.sources if name in ladder.trained or name in ladder.scored]
        resources = Resources(cpus=max(1, local_cores(ladder.hardware) // len(used)))
        self.caches = {name: self._cache_step(name, ladder.sources[name], resources) for name in used}

    def mixture(self, ctx: StepContext, name: str) -> LmDataConfig:
        ladder = self._ladder
        return mixture(
            ctx,
            train={self.caches[source]: weight for source, weight in ladder.weights[name].items() if weight},
            validation=[self.caches[source] for source in ladder.scored],
            # Mixtures compare only if all are scored on the same documents, whether or not they train on a source.
            held_out=[self.caches[source] for source in ladder.scored if source in ladder.trained],
        )

    def _cache_step(self, name: str, source: Source, resources: Resources) -> ArtifactStep[None]:
        if source.installed:
            package, kind = source.installed.split("/")
            text: ArtifactStep[Any] = installed_text_step(package)
            within: str | None = f"{kind}.jsonl"
        else:
            text, within = ArtifactStep.adopt(f"text/{name}", source.version, str(source.path)), source.files
        held_out = source.validation_path and ArtifactStep.adopt(
            f"held-out/{name}", text.version, source.validation_path
        )
        self.inputs += [text, held_out] if held_out else [text]
        options = source.model_dump(
            include={"text_key", "format", "validation_share", "shard_bytes"}, exclude_none=True
        )

        def build_config(ctx: StepContext) -> TokenizeConfig:
            path = ctx.artifact_path(text)
            return TokenizeConfig(
                train_paths=[f"{glob.escape(path)}/{within}" if within else path],
                validation_paths=[ctx.artifact_path(held_out)] if held_out else [],
                cache_path=ctx.output_path,
                tokenizer=ctx.artifact_path(self.tokenizer),
                eos_token=self._ladder.tokenizer.eos_token,
                **options,
            )

        return ArtifactStep(
            f"tokens/{name}", text.version, build_cache, build_config, resources=resources, resumable=True
        )


def build_cache(config: TokenizeConfig) -> None:
    tokenize(config, current_step().executor(), progress=current_step().progress)


def _tokenizer_step(tokenizer: Tokenizer) -> ArtifactStep[Any]:
    if tokenizer.hub:
        # The file alone, so that the model's weights are not downloaded to be hashed.
        location = f"hf://{tokenizer.hub}/tokenizer.json"
        return ArtifactStep.adopt(f"tokenizers/{tokenizer.hub}", tokenizer.version, location)
    if tokenizer.path:
        return ArtifactStep.adopt("tokenizers/own", tokenizer.version, tokenizer.path)
    return byte_tokenizer.byte_tokenizer_step()


def _vocab_size(tokenizer: Tokenizer, step: ArtifactStep[Any]) -> int:
    if tokenizer.path or tokenizer.hub:
        return tokenizer.vocab_size or vocabulary_size(step.path())
    if (tokenizer.vocab_size or byte_tokenizer.VOCAB_SIZE) < byte_tokenizer.VOCAB_SIZE:
        raise LadderError(f"tokenizer.vocab_size: the byte tokenizer needs at least {byte_tokenizer.VOCAB_SIZE}.")
    return tokenizer.vocab_size or byte_tokenizer.VOCAB_SIZE
