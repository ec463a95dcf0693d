"""Why a step is not in the store, field by field."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from marin_steps._canonical import Json, dumps
from marin_steps._errors import first_few
from marin_steps._store.formats import Record

NEVER_BUILT = "never built"
_CANDIDATES = 16


def flatten(value: Json, where: str = "") -> Iterator[tuple[str, str]]:
    """A canonical value as (field, text) pairs."""
    match value:
        case {"dataclass": name, "fields": fields}:
            yield f"type of {where or 'config'}", name
            for field, item in fields.items():
                yield from flatten(item, f"{where}.{field}".removeprefix("."))
        case {"mapping": [_, *_] as pairs}:
            for key, item in pairs:
                step = f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{_show(key)}]"
                yield from flatten(item, f"{where}{step}".removeprefix("."))
        case ([_, *_] as items) | {"tuple": [_, *_] as items} | {"sequence": [_, *_] as items}:
            yield f"type of {where or 'config'}", "list" if isinstance(value, list) else next(iter(value))
            for index, item in enumerate(items):
                yield from flatten(item, f"{where}[{index}]")
        case _:
            yield where or "config", _show(value)


def _show(value: Json) -> str:
    match value:
        case str() if value.startswith("/<store>/"):
            return value.removeprefix("/<store>/")
        case {"enum": name, "member": member}:
            return f"{name}.{member}"
        case {"float": text} | {"result": text}:
            return str(text)
        case {"set": items}:
            return f"{{{', '.join(map(_show, items))}}}" if items else "set()"
        case {"tuple": items}:
            return f"({', '.join(map(_show, items))})"
        case dict() | list():
            return dumps(value)
    return repr(value)


def _facts(version: str, config: Json) -> dict[str, str]:
    return {"step version": version, **dict(flatten(config))}


class History:
    """The records of one name. It finds the nearest without comparing each miss with every record."""

    def __init__(self, records: list[Record]) -> None:
        self._records = sorted(records, key=lambda record: record.finished, reverse=True)
        self._facts = [_facts(record.version, record.config) for record in self._records]
        self._holders: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for index, facts in enumerate(self._facts):
            for fact in facts.items():
                self._holders[fact].append(index)

    def explain_miss(self, version: str, config: Json, input_keys: set[str]) -> list[str]:
        if not self._records:
            return [NEVER_BUILT]
        facts = _facts(version, config)
        # The nearest record shares the step's rarest facts, or else is likely to be a recent one.
        sharing = sorted((self._holders.get(fact, []) for fact in facts.items()), key=len)
        shared = Counter(index for holders in sharing for index in holders[:_CANDIDATES])
        rarest = [index for holders in sharing for index in holders[:_CANDIDATES]][:_CANDIDATES]
        candidates = {0, *rarest, *(index for index, _ in shared.most_common(_CANDIDATES))}
        changes, nearest = min(
            ((_changes(self._facts[index], facts), index) for index in candidates), key=lambda c: (len(c[0]), c[1])
        )
        # An input that the config does not mention shows only here.
        old, new = self._records[nearest].inputs.keys(), input_keys
        inputs = [f"no longer reads {key}" for key in sorted(old - new)] + [f"now reads {k}" for k in sorted(new - old)]
        mentioned = "\n".join(changes)
        changes += [change for change in inputs if change.rpartition(" ")[2] not in mentioned]
        return first_few(changes, 20) or ["an earlier record differs only in the type of a value"]


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{field}: {_brief(old.get(field))} -> {_brief(new.get(field))}"
        for field in {**old, **new}
        if old.get(field) != new.get(field) and (not field.startswith("type of ") or (field in old and field in new))
    ]


def _brief(text: str | None) -> str:
    if text is None:
        return "(absent)"
    return text if len(text) <= 160 else f"{text[:78]}...{text[-78:]}"
