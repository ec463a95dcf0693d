"""Which split a file belongs to by its name, in the words that `datasets` knows."""

import re

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_ANY_SPLIT_WORD = re.compile("|".join(_SPLIT_OF_WORD))
_SHARD_NUMBERS = re.compile(r"\d+[-_]of[-_]\d+.*")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def splits_in(name: str) -> set[str]:
    return {_SPLIT_OF_WORD[word] for word in _words(name) if word in _SPLIT_OF_WORD}


def split_of(path: str) -> str | None:
    """That of the outermost folder, or else the file, whose name has one split's word and no other's."""
    if not _ANY_SPLIT_WORD.search(path.lower()):
        return None
    return next((splits.pop() for part in path.split("/") if len(splits := splits_in(part)) == 1), None)


def ends_in_split(path: str) -> bool:
    """Whether a folder's name or the file's ends in a split's word, but for numbers: wiki.test, and not dev-guide."""
    parts = (_words(_SHARD_NUMBERS.sub("", part)) for part in path.split("/"))
    return any(words and words[-1] in _SPLIT_OF_WORD for words in parts)
