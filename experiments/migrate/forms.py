"""Reading and writing the JSON in which a step's record holds its config and its result."""

import json
from dataclasses import dataclass
from typing import Any

from marin_steps.migration import canonical

Json = Any


@dataclass(frozen=True)
class Verbatim:
    """Stands for an instance of a user's class, which a migration has no way to import."""

    text: str


def instance(kind: str, **fields: Json) -> Json:
    return {"dataclass": kind, "fields": fields}


def mapping(items: dict[str, Json]) -> Json:
    return {"mapping": sorted(([key, value] for key, value in items.items()), key=lambda pair: json.dumps(pair[0]))}


def path_of(key: str) -> str:
    return f"/<store>/{key}"


def key_in(path: str) -> str:
    return path.removeprefix("/<store>/")


def result_of(key: str, attributes: str = "") -> Json:
    return {"result": f"<{key}>{attributes}"}


def class_of(form: Json) -> str | None:
    return form.get("dataclass") if isinstance(form, dict) else None


def plain(form: Json) -> Any:
    """The value, with a dict in place of each dataclass."""
    match form:
        case list():
            return [plain(item) for item in form]
        case {"fields": fields}:
            return {name: plain(value) for name, value in fields.items()}
        case {"mapping": pairs}:
            return dict(plain(pairs))
        case {"tuple": items}:
            return tuple(plain(items))
        case {"float": text}:
            return float(text)
    return form


def built_in(form: Json) -> Any:
    """The model, optimizer or schedule that a config holds, or a `Verbatim` if the user wrote its class."""
    import marin_scaling
    import marin_train

    if not (name := class_of(form)):
        return Verbatim(json.dumps(form)) if isinstance(form, dict | list) else form
    if kind := getattr(marin_train, name, None) or getattr(marin_scaling, name, None):
        try:
            value = kind(**{field: built_in(each) for field, each in form["fields"].items()})
        except (TypeError, ValueError, marin_train.TrainError):
            value = None
        if written(value) == form:  # A user's class may have the name of a built-in one.
            return value
    return Verbatim(json.dumps(form))


def written(value: Any) -> Json:
    """The reverse of `built_in`."""

    def restored(form: dict[str, Json]) -> Json:
        return json.loads(form["fields"]["text"]) if class_of(form) == Verbatim.__name__ else form

    return json.loads(json.dumps(canonical(value)), object_hook=restored)
