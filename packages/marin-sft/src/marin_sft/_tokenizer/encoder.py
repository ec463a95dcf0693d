"""Conversations to tokens and loss weights, and generated tokens back to messages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marin_sft._errors import ChatError, NotAChatTokenizer
from marin_sft._format.layout import Span, TrainOn, generation_prompt, lay_out
from marin_sft._format.markers import BLANK_LINE, Marker, Piece
from marin_sft._format.messages import ROLES, Message, Tool
from marin_sft._format.reply import Reply, parse_pieces
from marin_sft._tokenizer.backend import Tokenizer
from marin_sft._tokenizer.definition import for_text_after_a_marker, with_exact_turns
from marin_sft._tokenizer.folder import TokenizerFiles, read_local
from marin_sft._tokenizer.settings import find_roles
from marin_sft._tokenizer.untrained import untrained_markers

Ids = Sequence[int] | NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Example:
    """One conversation. `loss_weight[t]` is the weight of predicting `tokens[t]`; nothing is shifted."""

    tokens: NDArray[np.int32]
    loss_weight: NDArray[np.float32]


class ChatEncoder:
    """Encodes with a folder that `prepare_tokenizer` wrote.

    Markers are placed by id and content is tokenized as text, so a message that quotes a marker cannot forge a turn.
    """

    vocab_size: int
    stop_ids: tuple[int, ...]
    pad_id: int

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            self._load(read_local(Path(folder)))
        except ChatError as error:
            raise type(error)(f'Cannot encode chats with the tokenizer "{folder}": {error}') from error

    def encode(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, *, train_on: TrainOn = "all"
    ) -> Example:
        """Supervises every assistant turn, or only the last. A message's own `weight` replaces its 1 or 0."""
        spans = lay_out(messages, tools, train_on)
        tokens, lengths = self._encode_spans(spans)
        return Example(
            np.array(tokens, np.int32), np.array([span.weight for span in spans], np.float32).repeat(lengths)
        )

    def encode_prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, *, enable_thinking: bool | None = None
    ) -> list[int]:
        """The ids from which a model generates its next turn, exactly as they precede that turn in training."""
        return self._encode_spans([*lay_out(messages, tools), generation_prompt(enable_thinking)])[0]

    def decode(self, ids: Ids) -> str:
        """The text, markers included. An id that the tokenizer lacks gives none."""
        return self._tokenizer.decode([id_ for id_ in map(int, ids) if 0 <= id_ < self.vocab_size])

    def parse_reply(self, ids: Ids) -> Reply:
        """Reads generated ids, the end of turn included. A marker that the model merely spelt out stays text."""
        ids = list(map(int, ids))
        end = next((index + 1 for index, id_ in enumerate(ids) if id_ in self.stop_ids), len(ids))
        # A batch pads the sequences that finish early.
        ids[end:] = [id_ for id_ in ids[end:] if id_ != self.pad_id and id_ not in self.stop_ids]
        pieces: list[Piece] = []
        for marker, group in groupby(ids, self._markers.get):
            run = list(group)
            pieces += [marker] * len(run) if marker else [self.decode(run)]
        reply = parse_pieces(pieces)
        strays = [
            f"{self.decode([id_])} is out of place" if id_ in self._special_ids else f"{id_} is not a token's id"
            for id_ in dict.fromkeys(ids)
            if id_ not in self._markers and (id_ in self._special_ids or not 0 <= id_ < self.vocab_size)
        ]
        return Reply(reply.message, (*reply.problems, *strays))

    def untrained_markers(self, embedding: ArrayLike, head: ArrayLike | None = None) -> tuple[int, ...]:
        """The ids of the markers whose rows a model lacks or never trained. Each table is [vocabulary, width]."""
        return untrained_markers(self._markers, embedding, head)

    def __getstate__(self) -> TokenizerFiles:
        return self._files

    def __setstate__(self, files: TokenizerFiles) -> None:
        self._load(files)

    def _load(self, files: TokenizerFiles) -> None:
        definition = self._prepared_definition(files)
        self._files = files
        self._tokenizer = Tokenizer(for_text_after_a_marker(definition))
        ids = self._tokenizer.vocabulary()
        roles = find_roles(files.settings, ids)
        self.vocab_size, self.stop_ids, self.pad_id = max(ids.values()) + 1, roles.stop_ids(ids), ids[roles.pad]
        self._markers = {ids[marker.value]: marker for marker in Marker}
        model = definition["model"]
        unknown_id = model.get("unk_id", ids.get(model.get("unk_token")))
        self._special_ids = {ids[token["content"]] for token in definition["added_tokens"] if token["special"]}
        self._special_ids.discard(unknown_id)
        self._fixed_ids: dict[Piece, list[int]] = {marker: [id_] for id_, marker in self._markers.items()}
        self._fixed_ids |= {text: self._encode_text(text) for text in (*ROLES, BLANK_LINE)}

    @staticmethod
    def _prepared_definition(files: TokenizerFiles) -> dict[str, Any]:
        definition = files.definition
        if definition.get("version") != "2.0":
            special = {token["content"] for token in definition.get("added_tokens", []) if token.get("special")}
            if all(marker.value in special for marker in Marker) and with_exact_turns(definition) == definition:
                return definition
        raise NotAChatTokenizer("it is not a chat tokenizer; make one with prepare_tokenizer or `marin-sft prepare`")

    def _encode_spans(self, spans: list[Span]) -> tuple[list[int], list[int]]:
        tokens: list[int] = []
        lengths = []
        previous = None
        for span in spans:
            start = len(tokens)
            for piece in span.pieces:
                if isinstance(piece, Marker):
                    tokens += self._fixed_ids[piece]
                elif isinstance(previous, str):
                    tokens += self._encode_after_blank_line(piece)
                else:
                    tokens += self._fixed_ids.get(piece) or self._encode_text(piece)
                previous = piece
            lengths.append(len(tokens) - start)
        return tokens, lengths

    def _encode_after_blank_line(self, text: str) -> list[int]:
        blank_line = self._fixed_ids[BLANK_LINE]
        ids = self._encode_text(BLANK_LINE + text)
        if ids[: len(blank_line)] == blank_line:
            return ids[len(blank_line) :]
        # Only an added token, such as Gemma's "\n\n\n", still reaches across. The prompt's ids come first.
        return self._encode_text(text)

    def _encode_text(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text)
        if self._special_ids.isdisjoint(ids):
            return ids
        # A special token that is also in the model's own vocabulary can be reached from plain text.
        return [plain for id_ in ids for plain in (self._spell_out(id_) if id_ in self._special_ids else [id_])]

    def _spell_out(self, id_: int) -> list[int]:
        return [plain for character in self.decode([id_]) for plain in self._tokenizer.encode(character)]
