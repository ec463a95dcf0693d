"""Copies the needed files of a data set into a folder, which is then an ordinary corpus."""

import json
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from marin_data._errors import DataError, whole_count
from marin_data._hashing import checked_json, with_hash
from marin_data._hub.heads import copy_head
from marin_data._hub.layout import Sizes, split_files
from marin_data._storage import Folder, as_location
from marin_data._text.listing import FETCH_RECORD, compression_of, is_clutter

_RECORD_VERSION = 1


@dataclass(frozen=True)
class HubDatasetConfig:
    """A split of a data set, and where to copy it. Making one reads nothing."""

    name: str
    output_path: str
    _: KW_ONLY
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    """A branch, a tag or a commit."""
    max_bytes: int | None = None
    """Takes about this much from the start of its files, in order of name, counted as the Hub stores them."""
    files: str | None = field(default=None, metadata={"fingerprint": "unless_default"})
    """A glob of the repository's files to take, in place of `subset` and `split`."""

    def __post_init__(self) -> None:
        if self.files and (self.subset or self.split != HubDatasetConfig.split):
            raise DataError("files names the files itself, so subset and split have no effect. Leave them out.")
        object.__setattr__(self, "output_path", as_location("output_path", self.output_path))
        if self.max_bytes is not None:
            object.__setattr__(self, "max_bytes", whole_count("max_bytes", self.max_bytes))


@dataclass(frozen=True)
class HubDataset:
    name: str
    commit: str
    files: tuple[str, ...]
    """Their names in the folder."""
    bytes: int
    """How much is taken, as the Hub stores it."""


class _File(NamedTuple):
    path: str
    size: int
    is_cut: bool
    """Whether only its first `size` bytes are wanted."""
    stored_size: int | None
    """For one that is cut, this is known only once it has been fetched."""

    @property
    def stored_name(self) -> str:
        return posixpath.splitext(self.path)[0] if self.is_cut and compression_of(self.path) else self.path


def check_dataset(config: HubDatasetConfig) -> HubDataset:
    """What `fetch_dataset` would take now. It asks the Hub for a listing, and fetches and writes nothing."""
    return _summary(config, *_choose(config))


def fetch_dataset(config: HubDatasetConfig, *, progress: Callable[[float], None] | None = None) -> HubDataset:
    """Fetches the files that the folder lacks. The first call pins the commit, and a whole folder needs no network."""
    folder = Folder(config.output_path)
    commit, files = _pinned(config, folder)
    present, done, total = folder.sizes(), 0, max(1, sum(file.size for file in files))
    for number, file in enumerate(files):
        if file.stored_name not in present:
            with folder.scratch() as scratch:
                with _asking_hub(config.name):
                    fetched = _download(config.name, commit, file, scratch)
                if file.is_cut:
                    files[number] = file._replace(stored_size=fetched.stat().st_size)
                    _write_record(config, folder, commit, files)
                folder.move_in(fetched, file.stored_name)
        elif present[file.stored_name] != file.stored_size:
            raise DataError(
                f"{folder.location}/{file.stored_name} has changed since it was fetched. Delete it, and it will be "
                "fetched again."
            )
        done += file.size
        if progress:
            progress(done / total)
    return _summary(config, commit, files)


def _summary(config: HubDatasetConfig, commit: str, files: list[_File]) -> HubDataset:
    return HubDataset(config.name, commit, tuple(file.stored_name for file in files), sum(file.size for file in files))


def _request(config: HubDatasetConfig) -> dict[str, object]:
    left_out = ["output_path"] if config.files else ["output_path", "files"]
    return {name: value for name, value in asdict(config).items() if name not in left_out}


def _write_record(config: HubDatasetConfig, folder: Folder, commit: str, files: list[_File]) -> None:
    record = {"version": _RECORD_VERSION, "request": _request(config), "commit": commit, "files": files}
    folder.write(FETCH_RECORD, json.dumps(with_hash(record), indent=1).encode())


def _pinned(config: HubDatasetConfig, folder: Folder) -> tuple[str, list[_File]]:
    if (content := folder.read(FETCH_RECORD)) is None:
        if others := [name for name in folder.sizes() if not is_clutter(name)]:
            raise DataError(f"{folder.location} already holds {others[0]}. Choose an empty folder.")
        commit, files = _choose(config)
        _write_record(config, folder, commit, files)
        return commit, files
    if (record := checked_json(content)) is None:
        raise DataError(f"{folder.location}/{FETCH_RECORD} is damaged. Delete the folder, and fetch it again.")
    if record["version"] != _RECORD_VERSION:
        raise DataError(f"{folder.location}/{FETCH_RECORD} has format version {record['version']}. Upgrade marin-data.")
    if record["request"] != _request(config):
        raise DataError(f"{folder.location} was fetched with {record['request']}. Choose another folder.")
    return record["commit"], [_File(*file) for file in record["files"]]


def _choose(config: HubDatasetConfig) -> tuple[str, list[_File]]:
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.hf_api import HfApi, RepoFile

    api = HfApi()

    @cache
    def list_below(folder: str) -> Sizes:
        entries = api.list_repo_tree(config.name, folder or None, recursive=True, revision=commit, repo_type="dataset")
        try:
            return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        except EntryNotFoundError:
            return {}

    with _asking_hub(config.name):
        info = api.dataset_info(config.name, revision=config.revision, expand=["sha", "cardData"])
        commit, configs = str(info.sha), info.card_data and info.card_data.get("configs")
        if config.files:
            configs = [{"data_files": config.files}]
        sizes = split_files(config.name, configs or [], config.subset, config.split, list_below)
    files, room = [], config.max_bytes or sum(sizes.values())
    for path, size in sizes.items():
        if {"", ".."} & set(path.split("/")):
            raise DataError(f'The data set "{config.name}" names a file outside itself: {path}')
        if room > 0:
            files.append(_File(path, room, True, None) if size > room else _File(path, size, False, size))
            room -= size
    return commit, files


def _download(name: str, commit: str, file: _File, scratch: Path) -> Path:
    from huggingface_hub import HfFileSystem, hf_hub_download

    if file.is_cut:
        remote = f"datasets/{name}@{commit}/{file.path}"
        block = min(max(file.size // 8, 2**16), 2**23)
        with HfFileSystem(skip_instance_cache=True).open(remote, "rb", block_size=block) as stream:
            copy_head(stream, file.path, file.size, scratch / "head")
        return scratch / "head"
    return Path(hf_hub_download(name, file.path, repo_type="dataset", revision=commit, local_dir=scratch))


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        yield
    except DataError:
        raise
    except GatedRepoError as error:
        raise DataError(f'The data set "{name}" is gated. Accept its terms on the Hub, and set HF_TOKEN.') from error
    except RepositoryNotFoundError as error:
        raise DataError(
            f'The Hub has no data set "{name}". Check the name, or set HF_TOKEN if it is private.'
        ) from error
    except RevisionNotFoundError as error:
        raise DataError(f'The data set "{name}" has no such revision. Give a branch, a tag or a commit.') from error
    except Exception as error:  # The Hub's client raises errors of its HTTP library too.
        reason = str(error).strip().partition("\n")[0]
        raise DataError(f'Cannot fetch the data set "{name}" from the Hub: {reason}') from error
