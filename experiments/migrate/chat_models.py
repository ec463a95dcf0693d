"""What earlier releases stored of fine-tunings, beside their runs."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from marin_steps.migration import StoredStep

from experiments.files import read_bytes
from experiments.migrate.forms import instance, key_in, mapping, plain
from experiments.migrate.requests import Request, with_keys_replaced
from experiments.offline.docstring_chats import LOOKUP
from experiments.sft import latest
from experiments.sft.settings import Settings


def settings_requests(
    tuning: StoredStep, steps: Mapping[str, StoredStep], kept: Mapping[str, str]
) -> Iterator[tuple[Request, Settings]]:
    """Stores the settings that were e879d6b's defaults, so that each old command still finds its fine-tuning."""
    old = plain(tuning.config)
    rows = steps.get(old["counts"]["result"].strip("<>"))
    if plain(tuning.result).get("fresh_ids") is not None or not (rows and rows.is_finished and tuning.is_intact):
        return
    from marin_train import inspect_model

    is_tiny = old["base_is_run"] and inspect_model(tuning.folder).parameter_count <= 2e6
    defaults: dict[str, Any] = (
        {"batch_size": 4, "learning_rate": 4e-3} if is_tiny else {"batch_size": 8, "learning_rate": 1e-4}
    )
    defaults["epochs"] = 1
    if not plain(rows.result)["too_long"]:  # A default that left chats out is not kept.
        defaults["seq_len"] = 2048
    used = {name: old[name] for name in ("seq_len", "batch_size", "epochs", "learning_rate")}
    optional = [name for name in used if used[name] == defaults.get(name)]
    files = with_keys_replaced(rows.config, kept)["fields"]
    for count in range(len(optional) + 1):
        for left_open in itertools.combinations(optional, count):
            given = mapping({name: value for name, value in used.items() if name not in left_open})
            inputs = {name: files[name] for name in ("chats", "validation", "tokenizer")}
            yield Request("sft/settings", instance("ChooseSettings", **inputs, given=given)), Settings(**used)


def note_chat_models(store: str, steps: Mapping[str, StoredStep], kept: Mapping[str, str]) -> None:
    """The note of the latest chat model named only that one, and not its base."""
    try:
        old = dict(json.loads(read_bytes(f"{store}/{latest.FILE}")))
    except (FileNotFoundError, ValueError, TypeError):
        old = {}
    if "models" in old:
        return
    models = []
    for export in (step for step in steps.values() if step.name == "sft/model" and step.is_intact):
        if (tuning := steps.get(key_in(export.config["fields"]["run"]))) and tuning.name == "sft/run":
            base, rows = key_in(tuning.config["fields"]["base"]), plain(tuning.config)["counts"]["result"].strip("<>")
            is_built_in = rows in steps and any(key.startswith("chats/docstrings/") for key in steps[rows].inputs)
            models.append(latest.ChatModel(export.key, kept.get(base, base), [LOOKUP] if is_built_in else None))
    if models:
        latest.write_note(store, sorted(models, key=lambda each: each.model == old.get("model")))
