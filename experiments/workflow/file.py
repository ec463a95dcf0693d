"""Reading a ladder file, with errors that name the key."""

import hashlib
import tomllib
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from experiments.errors import LadderError, suggestion
from experiments.tables import Table
from experiments.workflow.settings import Ladder

MAX_FILE_BYTES = 1_000_000
TEMPLATES = Path(__file__).parent / "templates"


def read_ladder(path: str | Path, folder: str | Path | None = None) -> Ladder:
    """The ladder in a TOML file. Its paths are relative to `folder`, by default the file's own."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LadderError(f"{path} is over {MAX_FILE_BYTES:,} bytes, which is the limit for a ladder file.")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        ladder = Ladder.model_validate(content, context={"folder": folder or path.parent})
        ladder._digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
        return ladder
    except OSError as error:
        raise LadderError(f"Cannot read {path}: {error.strerror}. `delphi init` writes a ladder file.") from error
    except UnicodeDecodeError as error:
        raise LadderError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise LadderError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise LadderError(f"{path} has brackets nested hundreds of levels deep, which no key takes.") from None
    except ValidationError as error:
        raise LadderError("\n".join(f"{path}: {_explain(fault)}" for fault in error.errors())) from error


def default_ladder() -> Ladder:
    """The ladder that `delphi init` writes, with the store left to $MARIN_PREFIX or the working directory."""
    return read_ladder(TEMPLATES / "laptop.toml").model_copy(update={"store": None})


def _explain(fault: ErrorDetails) -> str:
    steps = [step for step in fault["loc"] if step != "[key]"]
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    match fault["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. {_where_it_belongs(str(steps[-1]), _table_at(steps[:-1]))}"
        case "missing":
            return f"{key}: this key is required."
        case "value_error":
            return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
        case "string_type" if isinstance(fault["input"], float):
            return f"{key}: put the value in quotes, so that it is read as text and not as the number {fault['input']}."
        case "model_type" | "dict_type":
            return f"{key}: expected a table, as in [{key}], not {fault['input']!r}."
        case _:
            return f"{key}: {fault['msg'].removeprefix('Input ')}, not {fault['input']!r}."


def _where_it_belongs(key: str, table: type[Table]) -> str:
    # In TOML, a key appended to the end of a file silently joins the last table.
    if key in Ladder.model_fields:
        return f"Move {key!r} to the top of the file, above the first [table]."
    return suggestion(key, table.model_fields)


def _table_at(steps: list[int | str]) -> type[Table]:
    table: type[Table] = Ladder
    remaining = (step for step in steps if isinstance(step, str))
    for step in remaining:
        annotation = table.model_fields[step].annotation
        if typing.get_origin(annotation) is dict:
            next(remaining)
        table = next(_tables_in(annotation))
    return table


def _tables_in(annotation: Any) -> Iterator[type[Table]]:
    if isinstance(annotation, type) and issubclass(annotation, Table):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _tables_in(argument)
