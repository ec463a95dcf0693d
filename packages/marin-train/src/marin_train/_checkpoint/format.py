"""One checkpoint in storage: a manifest, and a zarr array for each leaf of a pytree.

The manifest is the commit record. It first says that the folder is incomplete, and is replaced atomically once
every host has written. So an interrupted write can be told from a checkpoint that was damaged later.
"""

import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from numpy.typing import NDArray

from marin_train._errors import TrainError
from marin_train._storage import filesystem, kvstore, remove_matching, scheme_of

FORMAT = "marin-train-checkpoint"
VERSION = 1

_MANIFEST = "checkpoint.json"
_FOLDER_NAME = re.compile(r"(step|final)-(\d{8,})")
# All that is ever deleted. A kill can leave tensorstore's lock files behind.
_ARRAY_FILE = re.compile(r"[^/]+/(zarr\.json|c(\.\d+)*)(\.__lock)?")
_MANIFEST_FILE = re.compile(r"checkpoint\.json(\.__lock)?")
_MAX_CHUNK_BYTES = 64 * 2**20
# tensorstore's errors that speak of the way to the store, and say nothing of what is stored.
_UNREACHABLE = re.compile(r"PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED")

Tree = TypeVar("Tree")


class Damaged(TrainError):
    """A checkpoint was once complete, and no longer reads back."""


@dataclass(frozen=True)
class HostArray:
    """The shards of one array that this host must write, copied off the devices."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    shard_shape: tuple[int, ...]
    shards: list[tuple[Any, NDArray[Any]]]

    def is_finite(self) -> bool:
        return not jnp.issubdtype(self.dtype, jnp.inexact) or all(np.isfinite(data).all() for _, data in self.shards)


def copy_to_host(tree: Any) -> dict[str, HostArray]:
    """A copy that stays valid after the next step has overwritten the devices' buffers."""
    arrays = named_leaves(tree)
    owned = {name: [s for s in array.addressable_shards if s.replica_id == 0] for name, array in arrays.items()}
    for shards in owned.values():
        for shard in shards:
            shard.data.copy_to_host_async()
    return {
        name: HostArray(
            array.shape,
            array.dtype,
            array.sharding.shard_shape(array.shape),
            [(shard.index, np.array(shard.data)) for shard in owned[name]],
        )
        for name, array in arrays.items()
    }


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint's folder, whatever state it is in. `step` and `is_final` are what its name says."""

    step: int
    is_final: bool
    url: str

    @staticmethod
    def under(output_path: str, step: int, is_final: bool) -> "Checkpoint":
        name = f"{'final' if is_final else 'step'}-{step:08d}"
        return Checkpoint(step, is_final, f"{output_path.rstrip('/')}/checkpoints/{name}")

    def begin(self, arrays: Mapping[str, HostArray]) -> None:
        """Lays out empty arrays, in place of anything that an earlier attempt left. One host calls this."""
        self._clear()
        for created in [ts.open(self._spec(name, array), create=True) for name, array in arrays.items()]:
            created.result()

    def write(self, arrays: Mapping[str, HostArray]) -> None:
        """Writes this host's shards. Every host calls this."""
        writes = []
        for name, array in arrays.items():
            store = ts.open(self._spec(name, array), open=True, assume_metadata=True).result()
            writes += [store[at].write(data, can_reference_source_data_indefinitely=True) for at, data in array.shards]
        for write in writes:
            write.result()

    def commit(self, arrays: Mapping[str, HostArray], metadata: Mapping[str, Any]) -> None:
        """Makes the checkpoint count. One host calls this."""
        keys = _store(f"{self.url}/arrays").list().result()
        files = Counter(key.decode().partition("/")[0] for key in keys)
        for name, array in arrays.items():
            if files[name] < 1 + math.prod(array.shape) // math.prod(_chunk_shape(array)):
                raise OSError(f'part of "{name}" did not arrive. All hosts must write to one shared folder.')
        listing = {name: {"shape": array.shape, "dtype": array.dtype.name} for name, array in arrays.items()}
        self._write_manifest({"complete": True, "step": self.step, **metadata, "arrays": listing})

    def delete(self) -> None:
        """Deletes the checkpoint's own files. Whatever else a user keeps in its folder stays."""
        if os.path.islink(self.url):  # What it points to belongs to another run.
            os.unlink(self.url)
        elif self._clear():
            remove_matching(self.url, _MANIFEST_FILE)

    def manifest(self) -> dict[str, Any] | None:
        """The manifest, or None if the writing or deleting of this checkpoint never ended."""
        fs, path = filesystem(self.url)
        try:
            manifest: dict[str, Any] = json.loads(fs.cat_file(f"{path}/{_MANIFEST}"))
            newer = manifest["format"] == FORMAT and manifest["version"] > VERSION
        except FileNotFoundError:
            if not fs.exists(f"{path}/arrays"):
                return None
            raise Damaged(f"{self.url} is damaged: {_MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{self.url} is damaged: {_MANIFEST} cannot be parsed") from None
        if newer:
            raise TrainError(
                f"{self.url} has checkpoint format version {manifest['version']}, and this release of marin-train "
                f"reads up to version {VERSION}. Upgrade marin-train."
            )
        if manifest.pop("crc32", None) != _checksum(manifest):
            raise Damaged(f"{self.url} is damaged: {_MANIFEST} does not match its checksum")
        return manifest if manifest["complete"] else None

    def read(self, manifest: Mapping[str, Any], template: Tree) -> Tree:
        """The arrays that `template` names, sharded as its leaves are. Each host reads only its own shards."""
        wanted = named_leaves(template)
        for name, leaf in wanted.items():
            stored = manifest["arrays"].get(name, "nothing")
            if stored != (needed := {"shape": list(leaf.shape), "dtype": leaf.dtype.name}):
                raise TrainError(f'{self.url} holds {stored} for "{name}", where this run needs {needed}.')
        opening = {name: ts.open(self._spec(name), open=True, shape=leaf.shape) for name, leaf in wanted.items()}
        arrays = []
        for name, leaf in wanted.items():
            try:
                arrays.append(_read_shards(opening[name].result(), leaf))
            except ValueError as error:
                if _UNREACHABLE.match(str(error)):
                    raise TrainError(f"Cannot reach {self.url}: {reason_of(error)}") from None
                raise Damaged(f'{self.url} is damaged: "{name}" cannot be read ({reason_of(error)})') from None
        restored: Tree = jax.tree.unflatten(jax.tree.structure(template), arrays)
        return restored

    def _spec(self, name: str, array: HostArray | None = None) -> dict[str, Any]:
        spec: dict[str, Any] = {
            "driver": "zarr3",
            "kvstore": kvstore(f"{self.url}/arrays/{name}"),
            # Without these two, a lost chunk would read back as zeros.
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
        if array is not None:
            spec["metadata"] = {
                "shape": array.shape,
                "data_type": array.dtype.name,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(array)}},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            }
        return spec

    def _clear(self) -> bool:
        """Whether arrays/ is gone. If it is not, only the manifest tells that this folder is not damaged."""
        self._write_manifest({"complete": False})
        return remove_matching(f"{self.url}/arrays", _ARRAY_FILE)

    def _write_manifest(self, content: Mapping[str, Any]) -> None:
        manifest = {"format": FORMAT, "version": VERSION, **content}
        text = json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1) + "\n"
        # tensorstore replaces a local file atomically and syncs it, which fsspec does not.
        _store(self.url).write(_MANIFEST, text).result()


def find_checkpoints(location: str) -> list[Checkpoint]:
    """The checkpoints of a run's folder, newest first; or the one that `location` itself is, under any name."""
    if is_checkpoint(location):
        return [Checkpoint(0, False, location.rstrip("/"))]
    fs, path = filesystem(location)
    if not fs.isdir(f"{path}/checkpoints"):
        return []
    folders = filter(fs.isdir, fs.ls(f"{path}/checkpoints", detail=False))
    names = (folder.rstrip("/").rpartition("/")[2] for folder in folders)
    matches = filter(None, map(_FOLDER_NAME.fullmatch, names))
    return sorted((Checkpoint.under(location, int(match[2]), match[1] == "final") for match in matches), reverse=True)


def run_folder(location: str) -> str | None:
    """The folder of the run that `location` is, or is a checkpoint of. None for a checkpoint that was moved."""
    if not is_checkpoint(location):
        return location
    parent = (location if scheme_of(location) else filesystem(location)[1]).rstrip("/").rpartition("/")[0]
    return parent.removesuffix("/checkpoints") if parent.endswith("/checkpoints") else None


def is_checkpoint(location: str) -> bool:
    fs, path = filesystem(location)
    return bool(fs.exists(f"{path}/{_MANIFEST}"))


def reason_of(error: Exception) -> str:
    """The message, without the spec and the source locations that tensorstore appends."""
    return re.split(r" \[\w+( \w+)?='", str(error))[0]


def _store(url: str) -> ts.KvStore:
    return ts.KvStore.open(kvstore(url)).result()


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {quote(jax.tree_util.keystr(path, simple=True, separator="."), safe=""): leaf for path, leaf in leaves}
    if len(named) != len(leaves):
        raise TrainError("Two arrays of the training state have the same dotted path, so they cannot be saved.")
    return named


def _chunk_shape(array: HostArray) -> list[int]:
    """A shape that divides a shard, so that no two hosts write to one chunk."""
    shape = [max(size, 1) for size in array.shard_shape]
    for axis, size in enumerate(shape):
        divisors = (d for d in range(size, 0, -1) if size % d == 0)
        while math.prod(shape) * array.dtype.itemsize > _MAX_CHUNK_BYTES and shape[axis] > 1:
            shape[axis] = next(divisors)
    return shape


def _read_shards(store: ts.TensorStore, leaf: Any) -> jax.Array:
    sharding = leaf.sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    # Keyed by repr, since slices cannot be hashed before Python 3.12.
    distinct = {repr(at): at for at in sharding.addressable_devices_indices_map(leaf.shape).values()}
    reads = {key: store[at].read() for key, at in distinct.items()}
    shards = [
        jax.device_put(reads[repr(at)].result(), device, may_alias=False)
        for device, at in sharding.addressable_devices_indices_map(leaf.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, shards)
