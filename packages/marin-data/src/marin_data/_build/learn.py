"""Text files to a tokenizer of their own."""

import heapq
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import cycle

import numpy as np

from marin_data._build.text_sample import sample_text
from marin_data._errors import DataError, quoted, whole_count, whole_number
from marin_data._order.weights import checked_shares
from marin_data._storage import Folder, as_location
from marin_data._text.documents import Document, PieceReader
from marin_data._text.source import TextSource, find_inputs, no_documents, parsing_of
from marin_data._tokenizer.bpe import END_OF_TEXT, SMALLEST_VOCABULARY, definition, learn_merges
from marin_data._tokenizer.encoder import Encoder
from marin_data._tokenizer.files import SPEC_FILE

_LARGEST_VOCABULARY = 2**20
_MEASURED_BYTES = 2**18
_LEAST_ROOM_FOR_WORDS = 2**24
_LETTERS = re.compile(rb"[A-Za-z\x80-\xff]+")
_SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "eos_token": END_OF_TEXT,
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


@dataclass(frozen=True)
class LearnTokenizerConfig:
    """What to learn a byte-level BPE from, and where to put it. Making one reads nothing."""

    sources: Mapping[str, TextSource]
    weights: Mapping[str, float]
    """Each source's share of the sample's bytes. One with no weight is only measured."""
    vocab_size: int
    """With the 256 bytes and the 11 markers."""
    output_path: str
    _: KW_ONLY
    sample_bytes: int = 64 * 2**20
    seed: int = 0

    def __post_init__(self) -> None:
        for name, source in self.sources.items():
            if not isinstance(source, TextSource):
                raise DataError(f"sources must map names to TextSources, not {name!r} to {source!r}.")
        size = whole_count("The size of the vocabulary", self.vocab_size)
        normal_form = {
            "sources": dict(sorted(self.sources.items())),
            "weights": checked_shares(self.weights, self.sources),
            "vocab_size": whole_number("The size of the vocabulary", size, SMALLEST_VOCABULARY, _LARGEST_VOCABULARY),
            "output_path": as_location("output_path", self.output_path),
            "sample_bytes": whole_count("sample_bytes", self.sample_bytes),
            "seed": whole_number("seed", self.seed),
        }
        for name, value in normal_form.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class LearntTokenizer:
    vocab_size: int
    bytes_per_token: dict[str, float]
    """For each source, on a sample of its held-out documents, or of its training documents if it has none."""


def learn_tokenizer(config: LearnTokenizerConfig) -> LearntTokenizer:
    """Learns from training documents alone, and writes a tokenizer.json and its settings. It overwrites nothing."""
    folder = Folder(config.output_path)
    training, measured = {}, {}
    for name, source in config.sources.items():
        size = math.ceil(config.weights.get(name, 0) * config.sample_bytes)
        training[name], measured[name] = _samples(name, source, size, config.seed)
    room = max(_LEAST_ROOM_FOR_WORDS, config.sample_bytes // 4)
    texts = _until_words_fill(room, _by_weight(training, config.weights))
    merges = learn_merges(texts, config.vocab_size - SMALLEST_VOCABULARY)
    if (size := SMALLEST_VOCABULARY + len(merges)) < config.vocab_size:
        raise DataError(
            f"The sample of {quoted(config.weights)} has words for only {size:,} tokens, not {config.vocab_size:,}. "
            "Ask for fewer, or give more text."
        )
    spec = json.dumps(definition(merges), ensure_ascii=False).encode()
    files = {"tokenizer_config.json": json.dumps(_SETTINGS, indent=1).encode(), SPEC_FILE: spec}
    for name, content in files.items():
        if folder.read(name) not in (None, content):
            raise DataError(f"{folder.location} already has another {name}. Delete it, or choose another folder.")
    for name, content in files.items():
        folder.write(name, content)
    encoder = Encoder(spec, ())
    return LearntTokenizer(size, {name: _bytes_per_token(encoder, passages) for name, passages in measured.items()})


def _samples(name: str, source: TextSource, size: int, seed: int) -> tuple[list[bytes], list[bytes]]:
    """Passages to learn from, and passages to measure on."""
    inputs, parsing = find_inputs(source), parsing_of(source)
    held_out = (document.hash for file in inputs.validation for document in PieceReader(file.whole(), parsing))
    hashes = np.unique(np.fromiter(held_out, np.uint64))
    threshold = 0 if source.validation_paths else int(source.validation_share * 2**64)

    def is_held_out(document: Document) -> bool:
        if len(hashes):
            return int(hashes.take(hashes.searchsorted(np.uint64(document.hash)), mode="clip")) == document.hash
        return document.hash < threshold

    def is_training(document: Document) -> bool:
        return not is_held_out(document)

    training = sample_text(inputs.train, parsing, is_training, size, seed) if size else []
    if size and not training and inputs.train:
        raise DataError(f'Source "{name}" has no training document. {no_documents(source, inputs.train)}')
    if size and not training:
        raise DataError(f'Source "{name}" has only validation files. Give it no weight.')
    measured = sample_text(inputs.validation or inputs.train, parsing, is_held_out, _MEASURED_BYTES, seed)
    measured = measured or sample_text(inputs.train, parsing, is_training, _MEASURED_BYTES, seed)
    if not measured:
        raise no_documents(source, inputs.train + inputs.validation)
    return training, measured


def _by_weight(samples: Mapping[str, list[bytes]], shares: Mapping[str, float]) -> Iterator[bytes]:
    """Every prefix has the sources in their shares. One with less than its share is repeated, as in training."""
    total = sum(len(passage) for passages in samples.values() for passage in passages)

    def with_progress(name: str) -> Iterator[tuple[float, bytes]]:
        given, passages = 0, cycle(samples[name])
        while (progress := given / (shares[name] * total)) < 1:
            given += len(passage := next(passages))
            yield progress, passage

    return (passage for _, passage in heapq.merge(*(with_progress(name) for name in shares if shares[name])))


def _until_words_fill(room: int, passages: Iterator[bytes]) -> Iterator[str]:
    """Learning takes some 40 bytes of memory for each byte of distinct words. In Chinese, most clauses are one."""
    seen: set[bytes] = set()
    for passage in passages:
        yield passage.decode()
        new = set(_LETTERS.findall(passage)) - seen
        seen |= new
        if (room := room - sum(map(len, new))) <= 0:
            return


def _bytes_per_token(encoder: Encoder, passages: list[bytes]) -> float:
    return sum(map(len, passages)) / sum(map(len, encoder.encode([passage.decode() for passage in passages])))
