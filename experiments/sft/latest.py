"""A note in the store of the models that `delphi sft` gave, so that `delphi chat` needs no folder."""

import contextlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from experiments.errors import LadderError
from experiments.files import read_bytes, write_whole

FILE = "sft/latest.json"


@dataclass(frozen=True)
class ChatModel:
    """Steps go by their keys, which are their folders within the store."""

    model: str
    base: str
    tools: list[dict[str, Any]] | None
    """Those that it was trained to expect."""


def note_latest(store: str, latest: ChatModel) -> None:
    """The note keeps the latest model of each base, in the order in which they came."""
    others = []
    with contextlib.suppress(LadderError):  # Writing it again is the remedy for a damaged note.
        others = [each for each in _read(store) if each.base != latest.base]
    write_note(store, [*others, latest])


def write_note(store: str, models: list[ChatModel]) -> None:
    content = {"version": 2, "models": [asdict(each) for each in models]}
    write_whole(f"{store}/{FILE}", json.dumps(content).encode())


def read_latest(store: str, bases: Collection[str] | None = None) -> ChatModel:
    """The latest of all, or the latest that was fine-tuned from one of a ladder's runs."""
    models = [each for each in _read(store) if bases is None or each.base in bases]
    if models:
        return models[-1]
    if bases is None:
        raise LadderError(f"{store} has no chat model yet. Run `delphi sft`, or give a model's folder or --store.")
    raise LadderError(
        f"None of the ladder's runs has been fine-tuned in {store}. Run `delphi sft` with the ladder file as --model. "
        f"`delphi chat --store {store}` talks to the store's latest model, whatever its base."
    )


def _read(store: str) -> list[ChatModel]:
    try:
        return [ChatModel(**each) for each in json.loads(read_bytes(f"{store}/{FILE}"))["models"]]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, RecursionError):
        raise LadderError(
            f"{store}/{FILE} is damaged. Repeat the last `delphi sft`, which trains nothing, or give one of the "
            f"folders in {store}/sft/model."
        ) from None
