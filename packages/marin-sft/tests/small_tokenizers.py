"""Small tokenizers with the habits of real ones, written as JSON because tokenizers 1.0 cannot train."""

import json

import tokenizers

MARKERS = [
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
]
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_MERGES = ["Ċ Ċ", "ĊĊ Ċ", "Ċ Ġ", "Ġ Ġ", "Ġ a", "a b", "Ġa b", ". Ċ", "e r", "u s", "us er", "< |", "| >", "ð Ł"]
WORD_MERGES = ["▁ a", "a b", "▁a b", "▁ ▁", "e r", "u s", "us er", "▁ user"]
SPACES_AS_BARS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


def byte_level(prefix_space=False, regex=True):
    return {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": regex}


def added(tokens, first_id, special=True):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": special}
    return [{"id": id_, "content": token, **flags} for id_, token in enumerate(tokens, first_id)]


def adds_bos(token, id_):
    bos, text = {"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {token: {"id": token, "ids": [id_], "tokens": [token]}},
    }


def bpe(alphabet, merges, extra=(), **options):
    tokens = [*alphabet, *(merge.replace(" ", "") for merge in merges), *extra]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocabulary, "merges": [merge.split(" ") for merge in merges], **options}


def byte_tokenizer(merges, specials, pre_tokenizer, extra=(), **options):
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    alphabet = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    model = bpe(alphabet, merges, extra, **options)
    return {
        "version": "1.0",
        "added_tokens": added(specials, len(model["vocab"].keys() - specials)),
        "pre_tokenizer": pre_tokenizer,
        "decoder": byte_level(),
        "model": model,
    }


def bytes_with_markers():
    return byte_tokenizer([], ["<|end_of_text|>", *MARKERS], byte_level(regex=False))


def markers_in_vocabulary():
    specials = ["<|end_of_text|>", *MARKERS]
    words = {"type": "Split", "pattern": {"Regex": r"\s"}, "behavior": "Isolated", "invert": False}
    splitters = {"type": "Sequence", "pretokenizers": [words, byte_level(regex=False)]}
    return byte_tokenizer([], specials, splitters, specials, ignore_merges=True)


def gpt2_style(prefix_space=False):
    definition = byte_tokenizer(BYTE_MERGES, ["<|endoftext|>"], byte_level(prefix_space), ["<|endoftext|>"])
    return definition | {"post_processor": byte_level()}


def llama_3_style(text_tokens=300, minor_version=1):
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    if minor_version:
        named |= {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
    slots = (f"reserved_special_token_{number}" for number in range(256))
    specials = [f"<|{named.get(offset) or next(slots)}|>" for offset in range(256 if text_tokens > 300 else 16)]
    split = {"type": "Split", "pattern": {"Regex": LLAMA_3_SPLIT}, "behavior": "Isolated", "invert": False}
    splitters = {"type": "Sequence", "pretokenizers": [split, byte_level(regex=False)]}
    filler = [f"w{number}" for number in range(text_tokens - 256 - len(BYTE_MERGES))]
    definition = byte_tokenizer(BYTE_MERGES, specials, splitters, filler, ignore_merges=True)
    processors = [byte_level(), adds_bos("<|begin_of_text|>", text_tokens)]
    return definition | {"post_processor": {"type": "Sequence", "processors": processors}}


def sentencepiece_style(merges=WORD_MERGES, **components):
    specials = ["<unk>", "<s>", "</s>"]
    alphabet = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127))]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "version": "1.0",
        "added_tokens": added(specials, 0),
        "post_processor": adds_bos("<s>", 1),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": bpe(alphabet, merges, unk_token="<unk>", byte_fallback=True),
        **components,
    }


def llama_2_style():
    normalizers = [{"type": "Prepend", "prepend": "▁"}, SPACES_AS_BARS]
    return sentencepiece_style(normalizer={"type": "Sequence", "normalizers": normalizers})


def unigram_style():
    definition = sentencepiece_style([*WORD_MERGES, "\n \n"], pre_tokenizer=METASPACE)
    pieces = [[token, 0.0 if id_ < 3 else -1 - id_ / 997] for token, id_ in definition["model"]["vocab"].items()]
    return definition | {"model": {"type": "Unigram", "unk_id": 0, "vocab": pieces, "byte_fallback": True}}


def gemma_style():
    """Runs of newlines are added tokens, which are matched before any pre-tokenizer can keep them apart."""
    definition = sentencepiece_style([*WORD_MERGES, "\n \n", "\n\n \n"], normalizer=SPACES_AS_BARS)
    definition["added_tokens"] += added(["\n\n", "\n\n\n"], definition["model"]["vocab"]["\n\n"], special=False)
    return definition


STYLES = {
    "bytes": bytes_with_markers,
    "markers-in-vocabulary": markers_in_vocabulary,
    "gpt2": gpt2_style,
    "prefix-space": lambda: gpt2_style(prefix_space=True),
    "llama-3": llama_3_style,
    "llama-2": llama_2_style,
    "metaspace": lambda: sentencepiece_style(pre_tokenizer=METASPACE),
    "unigram": unigram_style,
}


def save(definition, folder, **settings):
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def load(folder):
    """The folder's tokenizer as a server would use it, with nothing of this package in between."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
