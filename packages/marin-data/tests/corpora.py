"""Small tokenizers and corpora. The tokenizers are written as JSON, because tokenizers 1.0 cannot train."""

import io
import json

import numpy as np
import pytest
import tokenizers
from marin_data import TokenizeConfig, tokenize

EOS = 256
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_SHIFTED = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_TOKENS = [chr(256 + _SHIFTED.index(byte) if byte in _SHIFTED else byte) for byte in range(256)]


def added(number, content, special=True):
    rules = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, "special": special, **rules}


def byte_spec(merges=(), filler=0, **components):
    """Ids 0 to 255 are the bytes, 256 is EOS and 257 is BOS. Then come the filler, and what the merges make."""
    specials = ["<|endoftext|>", "<|begin_of_text|>"]
    tokens = [*_BYTE_TOKENS, *specials, *(f"f{number}" for number in range(filler))]
    tokens += sorted({merge.replace(" ", "") for merge in merges})
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [added(vocabulary[token], token) for token in specials],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [merge.split(" ") for merge in merges]},
        **components,
    }


def unigram_spec():
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁the", "ab", *map(chr, range(33, 127))]
    scores = [[token, 0.0] for token in specials] + [[token, -1 - n / 997] for n, token in enumerate(pieces)]
    return {
        "version": "1.0",
        "added_tokens": [added(number, token) for number, token in enumerate(specials)],
        "pre_tokenizer": METASPACE,
        "decoder": METASPACE,
        "model": {"type": "Unigram", "unk_id": 0, "vocab": scores, "byte_fallback": True},
    }


def save_tokenizer(folder, spec=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec or byte_spec()))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def plain_ids(spec, text):
    """What the tokenizers library gives, with nothing of this package in between."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def parquet(texts):
    pyarrow, tables, stream = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet"), io.BytesIO()
    tables.write_table(pyarrow.table({"text": texts}), stream, row_group_size=20)
    return stream.getvalue()


def arrow(texts, writer="new_stream"):
    pyarrow, stream = pytest.importorskip("pyarrow"), io.BytesIO()
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    with getattr(pyarrow.ipc, writer)(stream, table.schema) as batches:
        batches.write_table(table, max_chunksize=20)
    return stream.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    return path


def numbered(topic, count):
    return [f"{topic} {number} " + "é.x"[number % 3] * (number % 23) for number in range(count)]


def build(folder, texts, spec=None, **settings):
    """A cache of `texts` under `folder`, with nothing held out unless `settings` say so."""
    corpus, tokenizer = write(folder / "corpus.jsonl", texts), save_tokenizer(folder / "tokenizer", spec)
    return tokenize(TokenizeConfig([corpus], folder / "cache", tokenizer, **{"validation_share": 0} | settings))


def ids_of(cache, split="train"):
    return [document.tolist() for document in cache.documents(split)]


def as_text(tokens):
    return bytes(token for token in np.ravel(tokens).tolist() if token < 256).decode(errors="replace")


def texts_of(cache, split="train"):
    return [as_text(document) for document in cache.documents(split)]


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
