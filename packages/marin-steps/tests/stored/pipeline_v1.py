"""The pipeline that made store-v1. Its code digests are in those records, so it must never change."""

import os
from dataclasses import dataclass
from pathlib import Path

from marin_steps import Artifact, ArtifactStep, step

SEPARATOR = "\n"


@dataclass(frozen=True)
class SplitConfig:
    source: str
    output: str
    shortest: int = 2


@dataclass(frozen=True)
class Words(Artifact):
    count: int
    file: str


def split(config):
    words = [word for word in Path(config.source).read_text().split() if len(word) >= config.shortest]
    Path(config.output, "words.txt").write_text(SEPARATOR.join(words))
    return Words(len(words), f"{config.output}/words.txt")


@step(resumable=True)
def unfinished(words, output_path):
    with open(f"{output_path}/tally", "a") as file:
        file.write(f"{words.count:>2}")
    if "INTERRUPT" in os.environ:
        raise RuntimeError
    return Path(output_path, "tally").read_text()


def build(corpus):
    raw = ArtifactStep.adopt("raw/hamlet", "1", corpus)
    words = ArtifactStep("words", "1", split, lambda ctx: SplitConfig(ctx.artifact_path(raw), ctx.output_path))
    return raw, words, unfinished(words)
