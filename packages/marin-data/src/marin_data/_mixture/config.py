"""A mixture as a value: its sources, their weights, and the order of its rows."""

import numbers
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Protocol, TypeVar

from marin_data._build.tokenize import TokenizeConfig, build_cache
from marin_data._cache.finished import Cache, TokenizedCache
from marin_data._errors import DataError, whole_count, whole_number
from marin_data._hashing import hash_to_int
from marin_data._mixture.data import MixtureData, Reading
from marin_data._mixture.rows import MAX_SEQ_LEN
from marin_data._order.shuffle import DEFAULT_LM_DATA_SHUFFLE, Shuffle, checked_shuffle, shuffle_as_json
from marin_data._order.weights import checked_shares, quantise, require_source
from marin_data._storage import REMOTE_THREADS, as_location
from marin_data._tokenizer.files import Tokenizer, require_one_tokenizer

MAX_SOURCES = 10_000


class Handle(Protocol):
    """Stands for a cache that something else builds. It must be hashable."""

    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str: ...


Number = TypeVar("Number", bound=float)
AnyHandle = TypeVar("AnyHandle", bound=Handle)
AnyHandle_contra = TypeVar("AnyHandle_contra", bound=Handle, contravariant=True)


class Context(Protocol[AnyHandle_contra]):
    @property
    def is_fingerprint(self) -> bool: ...
    def artifact_path(self, handle: AnyHandle_contra, /) -> str: ...


@dataclass(frozen=True)
class DatasetComponent:
    """One source of a mixture."""

    cache_path: str
    version: str | None = None
    """With the source's name, this enters the seed."""
    source: TokenizeConfig | None = None
    """How to build the cache if it is missing."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "cache_path", as_location("cache_path", self.cache_path))
        if self.source and self.source.cache_path != self.cache_path:
            raise DataError(f"A component at {self.cache_path} has a source that builds {self.source.cache_path}.")


@dataclass(frozen=True)
class LmDataConfig:
    """A mixture. Making one reads nothing, and puts it in a normal form, so that equal mixtures compare equal."""

    components: Mapping[str, DatasetComponent]
    train_weights: Mapping[str, float]
    """Each component's share of the first stage. One that is only for validation, or joins later, has 0."""
    _: KW_ONLY
    validation: Sequence[str] = ()
    held_out: Sequence[str] = ()
    """Validation sources that are scored on their held-out split alone, as if they were trained on."""
    schedule: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    """Later stages: from each row number on, the weights that replace those before."""
    shuffle: Shuffle = DEFAULT_LM_DATA_SHUFFLE
    seed: int | None = None
    """If left out, it is derived from the first stage's sources and weights and from the shuffle."""
    max_epochs: float | Mapping[str, float] | None = field(default=None, metadata={"fingerprint": "never"})
    """A limit for every source, or for those named, which `open` checks, and `rows` too past `total_rows`."""
    unique_tokens: Mapping[str, int] | None = field(default=None, metadata={"fingerprint": "unless_default"})
    """Cuts sources down to samples of so many tokens. A sample lies within any larger one, in any mixture."""
    unique_share: Mapping[str, float] | None = field(default=None, metadata={"fingerprint": "unless_default"})
    """The same, as a share of each source."""

    def __post_init__(self) -> None:
        _check_source_count(len(self.components))
        for name, component in self.components.items():
            if not isinstance(name, str) or not isinstance(component, DatasetComponent):
                raise DataError(f"components must map names to DatasetComponents, not {name!r} to {component!r}.")
        components = dict(sorted(self.components.items()))
        first = shares = checked_shares(self.train_weights, components)
        schedule = {}
        for start in sorted(whole_number("The row at which a later stage starts", row, 1) for row in self.schedule):
            if (later := checked_shares(self.schedule[start], components, f" from row {start:,}")) != shares:
                schedule[start] = shares = later
        validation = _source_names(self.validation, components, "validation")
        held_out = _source_names(self.held_out, components, "held_out")
        for name, limit in self._epoch_limits().items():
            require_source(name, components, "max_epochs names")
            if not isinstance(limit, int | float) or not limit > 0:
                raise DataError(f'max_epochs for "{name}" must be a number above 0, not {limit!r}.')
        shuffle = checked_shuffle(self.shuffle)
        trained = set(first).union(*schedule.values())
        unique_tokens, unique_share = _checked_cuts(self.unique_tokens or {}, self.unique_share or {}, components)
        normal_form = {
            "unique_tokens": {name: count for name, count in unique_tokens.items() if name in trained} or None,
            "unique_share": {name: share for name, share in unique_share.items() if name in trained} or None,
            "components": components,
            "train_weights": dict.fromkeys(components, 0.0) | first,
            "validation": tuple(sorted(validation | held_out)),
            "held_out": tuple(sorted(held_out - trained)),
            "schedule": schedule,
            "shuffle": shuffle,
            "seed": _derive_seed(components, first, shuffle)
            if self.seed is None
            else whole_number("seed", self.seed, 0, 2**64 - 1),
        }
        for name, value in normal_form.items():
            object.__setattr__(self, name, value)

    @property
    def tokenizer(self) -> str:
        """Where the sources' common tokenizer is: that of the first training source."""
        component = next(self.components[name] for name, weight in self.train_weights.items() if weight)
        return component.source.tokenizer if component.source else f"{component.cache_path.rstrip('/')}/tokenizer"

    def reordered(self, n: int) -> "LmDataConfig":
        """The same mixture in its `n`th order of rows. Order 0 is its own, and each other has a seed of its own."""
        n = whole_number("n", n, 0, 2**64 - 1)
        return replace(self, seed=hash_to_int({"seed": self.seed, "order": n})) if n else self

    def open(
        self,
        seq_len: int,
        max_validation_rows: int | None = None,
        *,
        total_rows: int | None = None,
        memory_bytes: int = 4 * 2**30,
        executor: Executor | None = None,
    ) -> MixtureData:
        """Builds the caches that are missing (on `executor`, if given), checks the tokenizers, and opens the rows.

        `max_validation_rows` caps each validation source with an evenly spread subset. `total_rows` is the length of
        the run, which `max_epochs` needs. `memory_bytes` bounds the decoded rows kept, and changes only the speed.
        """
        seq_len, memory_bytes = (
            whole_number("seq_len", seq_len, 1, MAX_SEQ_LEN),
            whole_number("memory_bytes", memory_bytes),
        )
        if max_validation_rows is not None:
            max_validation_rows = whole_number("max_validation_rows", max_validation_rows, 1)
        if total_rows is not None:
            total_rows = whole_number("total_rows", total_rows)
        elif self.max_epochs is not None:
            raise DataError(
                "max_epochs is checked before the run starts, so open needs total_rows: steps × batch size."
            )
        reading = Reading(
            shares={0: self.train_weights, **self.schedule},
            shuffle=self.shuffle,
            seed=self.seed or 0,
            unique_tokens=self.unique_tokens or {},
            unique_share=self.unique_share or {},
            max_epochs=self._epoch_limits(),
            validation=self.validation,
            held_out=frozenset(self.held_out),
            seq_len=seq_len,
            max_validation_rows=max_validation_rows,
            total_rows=total_rows,
            memory_bytes=memory_bytes,
        )
        return MixtureData(reading, _open_caches(self, executor))

    def _epoch_limits(self) -> Mapping[str, float]:
        if self.max_epochs is None:
            return {}
        return (
            self.max_epochs if isinstance(self.max_epochs, Mapping) else dict.fromkeys(self.components, self.max_epochs)
        )


def mixture(
    ctx: Context[AnyHandle],
    train: Mapping[AnyHandle, float],
    validation: Iterable[AnyHandle] = (),
    *,
    held_out: Iterable[AnyHandle] = (),
    schedule: Mapping[int, Mapping[AnyHandle, float]] | None = None,
    shuffle: Shuffle = DEFAULT_LM_DATA_SHUFFLE,
    seed: int | None = None,
    max_epochs: float | Mapping[AnyHandle, float] | None = None,
    unique_tokens: Mapping[AnyHandle, int] | None = None,
    unique_share: Mapping[AnyHandle, float] | None = None,
) -> LmDataConfig:
    """A mixture of caches that a pipeline builds, keyed by their handles' names.

    While `ctx.is_fingerprint` it reads nothing, and the paths are the context's placeholders. Otherwise it also checks
    that every cache is finished and that they share one tokenizer. The seed is the same in both phases.
    """
    validation, held_out, schedule = list(validation), list(held_out), schedule or {}
    handles = [*train, *validation, *held_out, *(handle for weights in schedule.values() for handle in weights)]
    _check_source_count(len({handle.name for handle in handles}))
    components: dict[str, DatasetComponent] = {}
    for handle in sorted(dict.fromkeys(handles), key=lambda handle: handle.name):
        component = DatasetComponent(ctx.artifact_path(handle), handle.version)
        if (other := components.setdefault(handle.name, component)) != component:
            raise DataError(
                f'Two different sources are named "{handle.name}" (versions {other.version} and {handle.version}). '
                "Use one, or rename one."
            )

    def by_name(values: Mapping[AnyHandle, Number]) -> dict[str, Number]:
        for name, count in Counter(handle.name for handle in values).items():
            if count > 1:
                raise DataError(f'Source "{name}" is given {count} times in one mapping. Give it once.')
        return {handle.name: value for handle, value in values.items()}

    config = LmDataConfig(
        components,
        by_name(train),
        validation=[handle.name for handle in validation],
        held_out=[handle.name for handle in held_out],
        schedule={start: by_name(weights) for start, weights in schedule.items()},
        shuffle=shuffle,
        seed=seed,
        max_epochs=by_name(max_epochs) if isinstance(max_epochs, Mapping) else max_epochs,
        unique_tokens=by_name(unique_tokens or {}),
        unique_share=by_name(unique_share or {}),
    )
    if not ctx.is_fingerprint:
        _open_caches(config, None)
    return config


def lm_mixture_data_config(
    components: Mapping[str, TokenizeConfig | TokenizedCache | DatasetComponent | str],
    weights: Mapping[str, float],
    *,
    validation: Iterable[str] | None = None,
    held_out: Iterable[str] = (),
    schedule: Mapping[int, Mapping[str, float]] | None = None,
    shuffle: Shuffle = True,
    seed: int | None = None,
    max_epochs: float | Mapping[str, float] | None = None,
    unique_tokens: Mapping[str, int] | None = None,
    unique_share: Mapping[str, float] | None = None,
) -> LmDataConfig:
    """A mixture of caches to build (each a `TokenizeConfig`) or finished ones (a cache or its path). It reads nothing.

    By default the validation sources are those that have `validation_paths`, and those that are never trained on.
    """
    config = LmDataConfig(
        {name: _as_component(component) for name, component in components.items()},
        weights,
        schedule=schedule or {},
        shuffle=shuffle,
        seed=seed,
        max_epochs=max_epochs,
        unique_tokens=unique_tokens,
        unique_share=unique_share,
    )
    if validation is None:
        trained = {name for stage in (config.train_weights, *config.schedule.values()) for name in stage if stage[name]}
        validation = [
            name
            for name, component in config.components.items()
            if name not in trained or (component.source and component.source.validation_paths)
        ]
    return replace(
        config,
        validation=tuple(_source_names(validation, config.components, "validation")),
        held_out=tuple(_source_names(held_out, config.components, "held_out")),
    )


def _as_component(component: TokenizeConfig | TokenizedCache | DatasetComponent | str) -> DatasetComponent:
    if isinstance(component, TokenizeConfig):
        return DatasetComponent(component.cache_path, source=component)
    if isinstance(component, TokenizedCache):
        return DatasetComponent(component.path)
    return component if isinstance(component, DatasetComponent) else DatasetComponent(component)


def _source_names(names: Iterable[str], components: Mapping[str, DatasetComponent], setting: str) -> set[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        require_source(name, components, f"{setting} names")
    return set(names)


def _checked_cuts(
    tokens: Mapping[str, float], shares: Mapping[str, float], sources: Collection[str]
) -> tuple[dict[str, int], dict[str, float]]:
    """Both in order of name, with counts as integers, and without the shares that keep everything."""
    for setting, cuts in [("unique_tokens", tokens), ("unique_share", shares)]:
        if not isinstance(cuts, Mapping):
            raise DataError(f"{setting} must map sources to numbers, not be {cuts!r}.")
        for name in cuts:
            require_source(name, sources, f"{setting} names")
    for name, share in shares.items():
        if name in tokens:
            raise DataError(f'Source "{name}" has both unique_tokens and unique_share. Give it one.')
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 < share <= 1:
            raise DataError(f'unique_share for "{name}" must be above 0 and at most 1, not {share!r}.')
    return (
        {name: whole_count(f'unique_tokens for "{name}"', tokens[name]) for name in sorted(tokens)},
        {name: float(shares[name]) for name in sorted(shares) if shares[name] < 1},
    )


def _check_source_count(count: int) -> None:
    if not 1 <= count <= MAX_SOURCES:
        raise DataError(f"A mixture takes from 1 to {MAX_SOURCES:,} sources, not {count:,}.")


def _derive_seed(components: Mapping[str, DatasetComponent], shares: Mapping[str, float], shuffle: Shuffle) -> int:
    sources = [
        [name if components[name].version is None else f"{name}@{components[name].version}", units]
        for name, units in quantise(shares).items()
    ]
    return hash_to_int({"sources": sources, "shuffle": shuffle_as_json(shuffle)})


def _open_caches(config: LmDataConfig, executor: Executor | None) -> dict[str, Cache]:
    def open_cache(name: str) -> Cache:
        try:
            return Cache(config.components[name].cache_path)
        except DataError as error:
            raise DataError(f'Source "{name}": {error}') from error

    sources = {name: component.source for name, component in config.components.items() if component.source}
    # The tokenizers are compared before anything is built, which may take days.
    tokenizers = {path: Tokenizer.load(path) for path in {source.tokenizer for source in sources.values()}}
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        finished = [name for name in config.components if name not in sources]
        caches = dict(zip(finished, pool.map(open_cache, finished), strict=True))
    require_one_tokenizer(
        {name: cache.manifest["tokenizer"]["parts"] for name, cache in caches.items()}
        | {name: tokenizers[source.tokenizer].parts for name, source in sources.items()}
    )
    for name, source in sources.items():
        build_cache(source, tokenizers[source.tokenizer], executor, None)
        caches[name] = open_cache(name)
    return caches
