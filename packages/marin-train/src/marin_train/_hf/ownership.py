"""Which files of an export's folder an earlier export wrote, and nobody has changed since."""

import json
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from marin_train._errors import TrainError
from marin_train._hf.folder import HfFolder, as_json
from marin_train._storage import Location, filesystem

logger = logging.getLogger(__name__)

ANY_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_RECORD, _FORMAT = "marin_train_export.json", "marin-train-export"
_BEING_WRITTEN = None


def warn_if_changed(folder: HfFolder, name: str) -> None:
    """safetensors has no checksum, so a damaged weight would load. The user may also have changed it on purpose."""
    if "transformers_version" in folder.json("config.json"):  # Not ours, and the Hub need not be asked.
        return
    try:
        recorded = _checksums(folder.json(_RECORD)).get(name)
    except TrainError as error:
        logger.warning("%s The weights cannot be checked.", error)
        return
    if recorded is None:
        return
    crc = 0
    with folder.require(name).open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    if crc != recorded:
        logger.warning("%s of %s has been damaged or edited since it was exported.", name, folder.name)


def _checksums(record: Mapping[str, Any]) -> dict[str, int | None]:
    return dict(record["crc32"]) if isinstance(record.get("crc32"), dict) else {}


class ExportFolder:
    def __init__(self, location: Location) -> None:
        self._fs, self._path = filesystem(location)
        listing = self._fs.ls(self._path, detail=False) if self._fs.isdir(self._path) else []
        self.names = {entry.rstrip("/").rpartition("/")[2] for entry in listing}
        self._checksums = _checksums(self._json(_RECORD))
        config = self._json("config.json")
        # Exports from before there was a record are known by their config: transformers never writes these together.
        self.is_unrecorded_export = (
            _RECORD not in self.names
            and {"torch_dtype", "dtype", "rope_theta", "rope_parameters"} <= config.keys()
            and "transformers_version" not in config
        )

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(f"{self._path}/{name}"))

    def is_ours(self, name: str) -> bool:
        if self.is_unrecorded_export:
            return name in ("config.json", "generation_config.json") or bool(ANY_WEIGHTS.fullmatch(name))
        return name in self._checksums and self._checksums[name] in (_BEING_WRITTEN, zlib.crc32(self.read(name)))

    def replace(self, old: Collection[str], names: Collection[str], files: Iterable[tuple[str, bytes]]) -> None:
        """Deletes `old`, and writes `files`, which have these `names`. If it is cut short, it can be run again."""
        self._fs.makedirs(self._path, exist_ok=True)
        kept = {name: crc for name, crc in self._checksums.items() if name in self.names and name not in old}
        self._record(kept | dict.fromkeys([*old, *names], _BEING_WRITTEN))
        for name in sorted(old, key=lambda name: name != "config.json"):  # Without its config, half never loads.
            self._fs.rm_file(f"{self._path}/{name}")
        for name, content in files:
            self._fs.pipe_file(f"{self._path}/{name}", content)
            kept[name] = zlib.crc32(content)
        self._record(kept)

    def _record(self, checksums: Mapping[str, int | None]) -> None:
        self._fs.pipe_file(f"{self._path}/{_RECORD}", as_json({"format": _FORMAT, "version": 1, "crc32": checksums}))

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.read(name))) if name in self.names else {}
        except (TypeError, ValueError):
            return {}
