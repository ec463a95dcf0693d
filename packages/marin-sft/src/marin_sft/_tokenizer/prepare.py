"""Turns a base model's tokenizer into a chat tokenizer."""

import os
from dataclasses import dataclass
from pathlib import Path

from marin_sft._errors import ChatError
from marin_sft._format.markers import Marker
from marin_sft._tokenizer.backend import Definition, Tokenizer
from marin_sft._tokenizer.definition import for_text_after_a_marker, in_version_1, with_exact_turns, with_markers
from marin_sft._tokenizer.folder import TokenizerFiles, read_source, write_folder
from marin_sft._tokenizer.settings import find_roles, tokens_in_settings

_SAMPLE = 'Two lines,\n\nand {"a": 12}.\n'


@dataclass(frozen=True)
class PreparedTokenizer:
    """What a model must know of its chat tokenizer.

    `new_ids` were appended or renamed. `marker_ids` also holds the markers that the source already had, whose rows
    a base model may never have trained. `stop_ids` starts with the end of turn.
    """

    vocab_size: int
    new_ids: tuple[int, ...]
    marker_ids: tuple[int, ...]
    stop_ids: tuple[int, ...]
    pad_id: int


def prepare_tokenizer(source: str | os.PathLike[str], folder: str | os.PathLike[str]) -> PreparedTokenizer:
    """Writes `source` to `folder`, with one id for each marker and with the chat template, for transformers to load.

    `source` is a Hub name, a tokenizer.json, or a folder that holds one. The same source gives the same bytes.
    """
    try:
        return _prepare(read_source(os.fspath(source)), Path(folder))
    except ChatError as error:
        raise ChatError(f'Cannot prepare the tokenizer "{source}": {error}') from error


def _prepare(source: TokenizerFiles, folder: Path) -> PreparedTokenizer:
    before = Tokenizer(source.definition)
    if (decoded := before.decode(before.encode(_SAMPLE))).removeprefix(" ") != _SAMPLE:
        raise ChatError(f"it decodes {_SAMPLE!r} as {decoded!r}, and a chat needs a tokenizer that keeps all its text")
    listed = tokens_in_settings(source.settings, before.vocabulary())
    old_ids = before.vocabulary() | {token["content"]: token["id"] for token in listed}
    definition = in_version_1(source.definition)
    definition = {**definition, "added_tokens": [*definition.get("added_tokens", []), *listed]}
    definition = with_exact_turns(with_markers(definition, old_ids))
    after = Tokenizer(definition, match_special=True)
    _check_edits(before, after, definition)
    ids = after.vocabulary()
    write_folder(folder, TokenizerFiles(definition, source.settings), ids)
    roles = find_roles(source.settings, ids)
    return PreparedTokenizer(
        vocab_size=max(ids.values()) + 1,
        new_ids=tuple(sorted(ids[marker.value] for marker in Marker if marker.value not in old_ids)),
        marker_ids=tuple(sorted(ids[marker.value] for marker in Marker)),
        stop_ids=roles.stop_ids(ids),
        pad_id=ids[roles.pad],
    )


def _check_edits(before: Tokenizer, after: Tokenizer, definition: Definition) -> None:
    in_a_turn = Tokenizer(for_text_after_a_marker(definition))
    sample_ids = in_a_turn.encode(_SAMPLE)
    if (
        after.encode(_SAMPLE) != before.encode(_SAMPLE)
        or after.encode(Marker.THINK.value + _SAMPLE)[1:] != sample_ids
        or in_a_turn.decode(sample_ids) != _SAMPLE
    ):
        raise ChatError("it adds spaces to its text in a way that cannot be kept out of a conversation")
    for token in definition["added_tokens"]:
        if after.id_of(token["content"]) != token["id"]:
            raise ChatError(f"its ids have gaps, so {token['content']} cannot be given the id {token['id']}")
