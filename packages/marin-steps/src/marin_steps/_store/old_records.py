"""Records that earlier releases wrote, in today's form. Only `Store` calls this."""

import dataclasses
from typing import Any

from marin_steps._canonical import Encoder, Json, dumps, sha256
from marin_steps._errors import StepError
from marin_steps._files import Files
from marin_steps._secrets import masked, without_secrets
from marin_steps._store.formats import digest_of
from marin_steps._store.patterns import is_volatile
from marin_steps._store.results import ResultReader


def upgraded(content: dict[str, Json], files: Files, output: str) -> dict[str, Json]:
    """Raises ValueError, KeyError, TypeError or AttributeError if the record is damaged."""
    if content["format_version"] == 1:
        _refuse_if_inconsistent(content)
        content = content | {"foreign": _files_accepted_as_new(content)}
    if content.get("unhashed") is None:  # Version 1 did not note which volatile files the step wrote.
        present = () if content["location"] else files.entries(output)
        unhashed = sorted(name for name in present if is_volatile(name, tuple(content["volatile"])))
        # It also cut a long list of accepted files short, and the rest passed for the step's own.
        is_cut_short = bool(content["foreign"]) and any(each.startswith("and ") for each in _reasons(content))
        content = content | {"unhashed": unhashed, "wrote_all_files": not is_cut_short}
    if other := content.get("built_as"):  # It was built again from another config, so it is stale.
        content = content | {"code": content["code"] | {"the config of an equivalent step": other[:16]}}
    location = content["location"] and without_secrets(content["location"])
    return content | {"config": masked(content["config"]), "location": location}


def _reasons(content: dict[str, Json]) -> list[str]:
    return [reason for event in content["accepted"] for reason in event["reasons"]]


def _files_accepted_as_new(content: dict[str, Json]) -> list[str]:
    """Accepting a file that somebody had added made it one of the step's own. Only the reasons tell which."""
    leaf = f"-{content['fingerprint'][:12]}/"
    return [each.partition(leaf)[2].removesuffix(" is new") for each in _reasons(content) if each.endswith(" is new")]


def _refuse_if_inconsistent(content: dict[str, Json]) -> None:
    """Version 1 has no checksum, but its digests cover the files, the code and the result."""
    digests = digest_of(content["files"], content["result_digest"]), sha256(content["code"])
    if digests != (content["digest"], content["code_digest"]):
        raise ValueError("A digest is wrong.")
    try:
        forms = (_hashed_form(content["result"], by_class) for by_class in (False, True))
        if content["result_digest"] not in map(sha256, forms):
            raise ValueError("The result is not the one that was hashed.")
    except StepError:
        pass  # The result's class is not imported, so it is not known which fields were hashed.


def _hashed_form(value: Json, by_class: bool) -> Json:
    """A stored result in its canonical form. With `by_class`, without the fields that its classes leave out."""
    match value:
        case list():
            return [_hashed_form(item, by_class) for item in value]
        case {"dataclass": name, "fields": fields}:
            hashed = {key: _hashed_form(item, by_class) for key, item in fields.items()}
            left_out = _left_out(ResultReader("", None, None).find_class(name), hashed) if by_class else ()
            return {"dataclass": _bare(name), "fields": {k: v for k, v in hashed.items() if k not in left_out}}
        case {"enum": name, "member": member}:
            return {"enum": _bare(name), "member": member}
        case {"mapping": items} | {"set": items} | {"frozenset": items}:
            return {next(iter(value)): sorted(_hashed_form(items, by_class), key=dumps)}
        case dict():
            return {key: _hashed_form(item, by_class) for key, item in value.items()}
    return value


def _bare(class_name: str) -> str:
    return class_name.rpartition(":")[2].rpartition(".")[2]


def _left_out(kind: Any, hashed: dict[str, Json]) -> set[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name for field in fields if Encoder().is_left_out(field, hashed.get(field.name), "result")}
