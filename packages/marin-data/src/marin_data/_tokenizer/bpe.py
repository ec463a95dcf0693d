"""Learns byte-level BPE merges, and spells them as a tokenizer.json."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from marin_data._tokenizer.identity import Json

END_OF_TEXT = "<|end_of_text|>"
MARKERS = (
    END_OF_TEXT,
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|start_think|>",
    "<|end_think|>",
    "<|tool_call|>",
    "<|tool_call_end|>",
    "<|tool_result|>",
    "<|tool_result_end|>",
)
SMALLEST_VOCABULARY = 256 + len(MARKERS)

# Text is cut into words as in Llama 3, whose tokenizer Delphi uses.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
# Each merge passes over every word that holds its pair, so while learning, words are kept short.
_SHORT_WORDS = _WORDS.replace("+", "{1,64}").replace("*", "{0,64}")

Merge = tuple[bytes, bytes]


def learn_merges(texts: Iterator[str], count: int) -> list[Merge]:
    """Up to `count` merges: fewer if every word has become one token."""
    import rustbpe

    learner = rustbpe.Tokenizer()
    learner.train_from_iterator(texts, 256 + count, buffer_size=1024, pattern=_SHORT_WORDS)
    ranks: dict[Merge, int] = {}
    for token, _ in sorted(learner.get_mergeable_ranks(), key=lambda entry: entry[1])[256:]:
        ranks[_halves(bytes(token), ranks)] = len(ranks)
    return list(ranks)


def _halves(token: bytes, ranks: dict[Merge, int]) -> Merge:
    """rustbpe gives the tokens alone. The merges before a token leave it in the two parts that it was made of."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        _, place = min((ranks[pair], place) for place, pair in enumerate(pairwise(parts)) if pair in ranks)
        parts[place : place + 2] = [parts[place] + parts[place + 1]]
    return parts[0], parts[1]


def definition(merges: Sequence[Merge]) -> Json:
    """Ids 0 to 255 are the bytes. Then come the merges' tokens, and last the markers."""
    # `ByteLevel` spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 up.
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    spelling = {byte: 256 + number for number, byte in enumerate(hidden)}
    pairs = [[half.decode("latin-1").translate(spelling) for half in merge] for merge in merges]
    tokens = [chr(byte).translate(spelling) for byte in range(256)] + [left + right for left, right in pairs]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False}
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": text, **flags} for number, text in enumerate(MARKERS, len(tokens))],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": pairs},
    }
