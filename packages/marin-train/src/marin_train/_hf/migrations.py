"""Exports that earlier releases stored in another form."""

import json
from collections.abc import Callable, Mapping

from marin_train._hf.tensors import ANY_WEIGHTS


def files_of_unrecorded_export(names: set[str], read: Callable[[str], bytes], shipped: Mapping[str, bytes]) -> set[str]:
    """Which of a folder's files an export wrote, if it is from before exports had a record.

    It is known by its config.json: transformers never writes these keys together, and always writes its version.
    It copied its tokenizer's files unchanged, so those that equal the ones now `shipped` are its own.
    """
    try:
        keys = set(json.loads(read("config.json"))) if "config.json" in names else set()
    except (TypeError, ValueError):
        return set()
    if not keys >= {"torch_dtype", "dtype", "rope_theta", "rope_parameters"} or "transformers_version" in keys:
        return set()
    copies = {name for name in names & shipped.keys() if read(name) == shipped[name]}
    return copies | (names & {"config.json", "generation_config.json"}) | set(filter(ANY_WEIGHTS.fullmatch, names))
