"""Text files to a token cache."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed, wait
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial

import numpy as np
import xxhash

from marin_data._build.shard import Settings, ShardTask, build_shard, changed_input, may_have_changed
from marin_data._cache.finished import Cache, TokenizedCache
from marin_data._cache.layout import MANIFEST, STARTED, Json, finish_build, is_own_file, make_manifest, start_build
from marin_data._earlier_releases import plan_of_finished_cache
from marin_data._errors import DataError, log, quoted, whole_number
from marin_data._hashing import hash_json
from marin_data._storage import Folder, as_location
from marin_data._text.cutting import Shard, hash_of_plan, plan_shards
from marin_data._text.records import Format
from marin_data._text.source import TextSource, find_inputs, no_documents, parsing_of
from marin_data._tokenizer.encoder import encoder_for
from marin_data._tokenizer.files import SPEC_FILE, Tokenizer
from marin_data._tokenizer.identity import describe_difference


@dataclass(frozen=True)
class TokenizeConfig:
    """What to tokenize, with what, and where to. Making one reads nothing."""

    train_paths: Sequence[str]
    """Files, folders or globs, local or as fsspec URLs."""
    cache_path: str
    tokenizer: str
    """A Hub name, a tokenizer.json, or a folder that holds one."""
    text_key: str = "text"
    _: KW_ONLY
    validation_paths: Sequence[str] = ()
    validation_share: float = 0.01
    """The share of documents held out by a hash of their text, where there are no `validation_paths`."""
    format: Format | None = None
    """How to read every file. By default, each file's suffix says."""
    add_eos: bool = True
    add_bos: bool = False
    eos_token: str | None = None
    bos_token: str | None = None
    skip_bad_records: bool = False
    shard_bytes: int = 64 * 2**20
    """How much input makes a shard, the unit of parallel work and of resuming."""
    template: str | None = field(default=None, metadata={"fingerprint": "unless_default"})
    """Makes a document of several fields, in place of `text_key`: "{title}: {page.text}"."""
    separator: str | None = field(default=None, metadata={"fingerprint": "unless_default"})
    """What stands between documents inside a file or a record. "" says that nothing does."""

    def __post_init__(self) -> None:
        source = self.text_source
        for setting in fields(source):
            object.__setattr__(self, setting.name, getattr(source, setting.name))
        for name in ("cache_path", "tokenizer"):
            object.__setattr__(self, name, as_location(name, getattr(self, name)))
        for role in ("bos", "eos"):
            if getattr(self, f"{role}_token") is not None and not getattr(self, f"add_{role}"):
                raise DataError(f"{role}_token has no effect while add_{role} is False. Set `add_{role}=True`.")
        object.__setattr__(self, "shard_bytes", whole_number("shard_bytes", self.shard_bytes, 1))

    @property
    def text_source(self) -> TextSource:
        """The settings that say which documents there are."""
        return TextSource(**{setting.name: getattr(self, setting.name) for setting in fields(TextSource)})


def tokenize(
    config: TokenizeConfig, executor: Executor | None = None, *, progress: Callable[[float], None] | None = None
) -> TokenizedCache:
    """Builds the cache, finishes one that was interrupted, or checks that a finished one is what `config` asks for.

    Shards run on `executor`, or else one after another in this process; the cache is the same either way. `progress`
    is called with the fraction done.
    """
    return build_cache(config, Tokenizer.load(config.tokenizer), executor, progress)


def build_cache(
    config: TokenizeConfig, tokenizer: Tokenizer, executor: Executor | None, progress: Callable[[float], None] | None
) -> TokenizedCache:
    folder = Folder(config.cache_path)
    settings = Settings(
        parsing=parsing_of(config.text_source),
        bos_id=tokenizer.separator("bos", config.bos_token) if config.add_bos else None,
        eos_id=tokenizer.separator("eos", config.eos_token) if config.add_eos else None,
        validation_share=None if config.validation_paths else config.validation_share,
    )
    if folder.read(MANIFEST) is not None:
        _check_finished(config, Cache(folder.location), tokenizer, settings)
        return TokenizedCache(config.cache_path)

    inputs = find_inputs(config.text_source, partial(is_own_file, folder))
    if inputs.passed_over:
        log(f"Passed over, as not data: {quoted(inputs.passed_over)}.", logging.INFO)
    for warning in inputs.warnings:
        log(warning)
    shards = plan_shards(inputs, config.shard_bytes, settings.parsing)
    encoder_for(tokenizer.files[SPEC_FILE], settings.separators)  # An unusable tokenizer fails here, not in a worker.
    start_build(folder, tokenizer)
    records = _run(_tasks(folder, tokenizer, settings, shards), executor, progress or (lambda _: None))
    manifest = make_manifest(tokenizer, records, kind="text", settings=settings.record(), inputs=hash_of_plan(shards))
    if not any(record["splits"] for record in records):
        raise no_documents(config.text_source, [piece.file for shard in shards for piece in shard.pieces])
    if manifest["skipped"]["bad"]:
        _warn_of_unread_files(shards, records)
    finish_build(folder, manifest)
    return TokenizedCache(config.cache_path)


def _check_finished(config: TokenizeConfig, cache: Cache, tokenizer: Tokenizer, settings: Settings) -> None:
    def plan(every_file: bool) -> list[Shard]:
        inputs = find_inputs(config.text_source, partial(is_own_file, cache.folder), every_file)
        return plan_shards(inputs, config.shard_bytes, settings.parsing)

    try:
        shards = plan_of_finished_cache(cache, plan)
    except DataError as error:
        advice = f"To use the finished cache at {config.cache_path} as it is, give its path instead."
        raise DataError(f"{error} {advice}") from error
    if difference := _difference(cache, tokenizer, settings, shards):
        raise DataError(
            f"The cache at {config.cache_path} was built {difference}. Delete it, or choose another `cache_path`."
        )


def _warn_of_unread_files(shards: list[Shard], records: list[Json]) -> None:
    """Skipping is for a few records. A file with none left is more likely to be of another layout."""
    documents: Counter[str] = Counter()
    for shard, record in zip(shards, records, strict=True):
        for piece, counts in zip(shard.pieces, record["pieces"], strict=True):
            documents[piece.file.location] += counts["train"] + counts["validation"]
    if unread := [location for location, count in documents.items() if not count]:
        log(f"No document came from {quoted(unread)}.")


def _difference(cache: Cache, tokenizer: Tokenizer, settings: Settings, shards: list[Shard]) -> str | None:
    manifest = cache.manifest
    if manifest["kind"] != "text":
        return "from packed rows"
    if difference := describe_difference(manifest["tokenizer"]["parts"], tokenizer.parts):
        return f"with another tokenizer than the one now at {tokenizer.location}: {difference}"
    wanted = settings.record()
    for name in wanted | cache.settings:
        if cache.settings.get(name) != wanted.get(name):
            return f"with {name}={cache.settings.get(name)!r}, not {wanted.get(name)!r}"
    if manifest["inputs"] != hash_of_plan(shards):
        return "from other input: the files' names, sizes or format, or shard_bytes, have changed"
    started_at = cache.folder.changed_at(STARTED)
    for number, shard in enumerate(shards):
        if may_have_changed(shard, started_at) and (
            file := changed_input(shard, cache.shard_record(number), settings, started_at)
        ):
            return f"from other text than {file} now holds"
    return None


def _tasks(folder: Folder, tokenizer: Tokenizer, settings: Settings, shards: list[Shard]) -> list[ShardTask]:
    validation = [shard for shard in shards if shard.role == "validation"] if shards[0].role == "train" else []
    hashes = (document.hash for shard in validation for reader in settings.readers(shard) for document in reader)
    held_out = {"train": np.unique(np.fromiter(hashes, "<u8")), "validation": np.empty(0, "<u8")}
    held_out_hashes = {role: xxhash.xxh3_128_hexdigest(values.data) for role, values in held_out.items()}
    tokenizer_hash, started_at = tokenizer.record()["files"][SPEC_FILE], folder.changed_at(STARTED)
    stores_sizes = not tokenizer.spells_text_exactly(settings.separators)
    return [
        ShardTask(
            cache=folder.location,
            number=number,
            shard=shard,
            settings=settings,
            dtype=tokenizer.dtype,
            tokenizer_hash=tokenizer_hash,
            stores_sizes=stores_sizes,
            held_out=held_out[shard.role],
            key=hash_json([tokenizer.identity, settings.record(), shard.describe(), held_out_hashes[shard.role]]),
            started_at=started_at,
        )
        for number, shard in enumerate(shards)
    ]


def _run(tasks: list[ShardTask], executor: Executor | None, progress: Callable[[float], None]) -> list[Json]:
    records: dict[int, Json] = {}
    sizes = [1 + sum(piece.size for piece in task.shard.pieces) for task in tasks]
    total, done = sum(sizes), 0
    futures = {executor.submit(build_shard, task): task.number for task in tasks} if executor else {}
    finished = (
        ((futures[future], future.result()) for future in as_completed(futures))
        if executor
        else ((task.number, build_shard(task)) for task in tasks)
    )
    try:
        for number, records[number] in finished:
            done += sizes[number]
            progress(done / total)
    except Exception:
        # Shards under way are left to finish, so that none still writes when the caller tries again.
        wait([future for future in futures if not future.cancel()])
        raise
    finally:
        for future in futures:
            future.cancel()
    return [records[task.number] for task in tasks]
