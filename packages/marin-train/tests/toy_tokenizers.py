"""Small tokenizers of the usual families, as folders with the files that those families ship."""

import json

from marin_train._hf.tokenizer import _QWEN_WORDS

TEXTS = ["12 then 2024", " the  theme\n\nthe end ", "café café ﬁn 中", "It's THE\t'll", "<b>"]
VOCAB_SIZE = 300

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = [*map(chr, _VISIBLE), *(chr(256 + n) for n in range(256 - len(_VISIBLE)))]
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def _bpe(alphabet, space, specials, **options):
    merges = [["1", "2"], ["t", "h"], ["th", "e"], [space, "the"], [space, space], ["2", "0"]]
    pieces = [*alphabet, *("".join(pair) for pair in merges), *specials]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": pieces.index(token), "content": token, **flags} for token in specials],
        "model": {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": merges, **options},
    }


def _byte_level(specials, before=None, **options):
    split = {"type": "Sequence", "pretokenizers": [before, _BYTE_LEVEL | {"use_regex": before == _DIGITS}]}
    steps = {"pre_tokenizer": split if before else _BYTE_LEVEL, "decoder": _BYTE_LEVEL}
    return _bpe(_BYTES, "Ġ", specials, **options) | steps


def _split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _opening_with(token, spec):
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokens = {token: {"id": token, "ids": [spec["model"]["vocab"][token]], "tokens": [token]}}
    template = {"single": single, "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}], "special_tokens": tokens}
    return spec | {"post_processor": {"type": "TemplateProcessing", **template}}


_DIGITS = {"type": "Digits", "individual_digits": True}
_END = {"eos_token": "<|endoftext|>"}
_GPT2 = _byte_level(["<|endoftext|>"])
_LLAMA3 = _byte_level(["<|begin_of_text|>", "<|end_of_text|>"], _split(r"\p{N}{1,3}| ?\p{L}+"), ignore_merges=True)
_PIECES = [*(f"<0x{n:02X}>" for n in range(256)), *"▁the120"]
_LLAMA2 = _bpe(_PIECES, "▁", ["<unk>", "<s>", "</s>"], byte_fallback=True, unk_token="<unk>") | {
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    }
}

FAMILIES = {
    "bare": (_GPT2, None),
    "gpt2": (_GPT2, _END | {"tokenizer_class": "GPT2Tokenizer"}),
    "prefixed": (_GPT2 | {"pre_tokenizer": _BYTE_LEVEL | {"add_prefix_space": True}}, _END),
    "digits": (_byte_level(["<|endoftext|>"], _DIGITS), _END | {"tokenizer_class": "GPT2Tokenizer"}),
    "qwen": (
        _byte_level(["<|endoftext|>", "<|im_end|>"], _split(_QWEN_WORDS)) | {"normalizer": {"type": "NFC"}},
        _END | {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": False, "unk_token": None},
    ),
    "llama3": (
        _opening_with("<|begin_of_text|>", _LLAMA3),
        {"tokenizer_class": "TokenizersBackend", "bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
    ),
    "llama2": (
        _opening_with("<s>", _LLAMA2),
        {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True},
    ),
}


def write_family(name, folder):
    folder.mkdir(parents=True)
    for filename, content in zip(("tokenizer.json", "tokenizer_config.json"), FAMILIES[name], strict=True):
        if content is not None:
            (folder / filename).write_text(json.dumps(content))
    return folder
