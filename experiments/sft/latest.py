"""A note in the store of which model `delphi sft` gave last, so that `delphi chat` needs no argument."""

import json
from typing import Any

from experiments.errors import LadderError
from experiments.files import open_file, read_bytes

_FILE = "sft/latest.json"
Tools = list[dict[str, Any]] | None


def note_latest(store: str, model: str, tools: Tools) -> None:
    with open_file(f"{store}/{_FILE}", "wt") as file:
        json.dump({"model": model.removeprefix(f"{store}/"), "tools": tools}, file)


def read_latest(store: str) -> tuple[str, Tools]:
    """The model's folder, and the tools that it was trained to expect."""
    try:
        latest = json.loads(read_bytes(f"{store}/{_FILE}"))
        return f"{store}/" + latest["model"], latest["tools"]
    except FileNotFoundError:
        raise LadderError(
            f"{store} has no chat model yet. Run `delphi sft`, or give a model's folder, a ladder file or --store."
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise LadderError(
            f"{store}/{_FILE} is damaged. Repeat the last `delphi sft`, which trains nothing, or give one of the "
            f"folders in {store}/sft/model."
        ) from None
