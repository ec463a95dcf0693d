"""What `delphi migrate` has noted in a store, and the refusal of a store that still needs it."""

import json
import re
import shlex
from dataclasses import asdict, dataclass, field

from experiments.errors import LadderError
from experiments.files import filesystem, read_bytes, write_whole

_FILE = "migration.json"
_FORMAT = {"format": "delphi/migration", "version": 1}
UNCHECKED = (
    "These scores were not checked for text that is also in the training text, since an earlier release made them "
    "and checking could mean training again. `delphi migrate STORE --rescore` has them checked."
)


@dataclass(frozen=True)
class Migrated:
    """Steps go by their keys, which are their folders within the store."""

    fingerprints: dict[str, str] = field(default_factory=dict)
    """From the fingerprint that a run had, to its key."""
    interrupted: dict[str, list[str]] = field(default_factory=dict)
    """Runs that had not finished, each with the digests of the user's classes that it was begun with."""
    unchecked: list[str] = field(default_factory=list)
    """The token caches, and the digests of the tasks, whose old scores are kept without a search for leaks."""

    def write(self, store: str) -> None:
        write_whole(f"{store}/{_FILE}", json.dumps(_FORMAT | asdict(self), indent=1).encode())


def read_migration(store: str) -> Migrated:
    try:
        content = json.loads(read_bytes(f"{store}/{_FILE}"))
        if content["version"] > _FORMAT["version"]:
            raise LadderError(f"{store} was migrated by a later release. Upgrade the toolkit.")
        return Migrated(content["fingerprints"], content["interrupted"], content["unchecked"])
    except (FileNotFoundError, NotADirectoryError):
        if not _has_old_runs(store):
            return Migrated()
        finding = f"{store} was written by an earlier release"
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        finding = f"{store}/{_FILE} is damaged"
    raise LadderError(f"{finding}. Run `delphi migrate {shlex.quote(store)}`, which trains and moves nothing.")


def is_old_run(step_name: str) -> bool:
    """The name of such a run began with its budget, and a fine-tuning had a name of its own."""
    return bool(re.match(r"(runs|trunks)/\d|sft/run$", step_name))


def _has_old_runs(store: str) -> bool:
    fs, path = filesystem(store)
    return any(
        is_old_run(f"{kind}/{child.rstrip('/').rpartition('/')[2]}")
        for kind in ("runs", "trunks", "sft")
        if fs.isdir(f"{path}/{kind}")
        for child in fs.ls(f"{path}/{kind}", detail=False)
    )
