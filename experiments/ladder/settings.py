"""What a ladder is made of. Each class is one table of a ladder file, with the same keys."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from experiments.errors import suggestion

MAX_BUDGETS = 100
MAX_SEEDS = 100


def _beside_the_file(location: str, info: ValidationInfo) -> str:
    if "://" in location or not info.context:
        return location
    joined = os.path.join(info.context["folder"], os.path.expanduser(location))
    return joined if "://" in joined else os.path.abspath(joined)


def _distinct(values: list[Any]) -> list[Any]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"{value!r} is listed twice")
    return values


def _matching(pattern: str, otherwise: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{otherwise}, not {text!r}")
        return text

    return AfterValidator(check)


# Names and versions become folder names in the store.
Name = Annotated[
    str, _matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", "use only letters, digits and inner `_`, `.` and `-`, up to 80")
]
# A bare 2026.10 would be read as 2026.1, so only whole numbers may go without quotes.
Version = Annotated[Name, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Location = Annotated[str, Field(min_length=1), AfterValidator(_beside_the_file)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, max_length=MAX_SEEDS), AfterValidator(_distinct)
]
Slice = Annotated[
    str, _matching(r"(v4|v5p|v5e|v6e)(-[1-9]\d*)?", "expected v4, v5p, v5e or v6e, or a slice like v4-32")
]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Source(Table):
    path: Location | None = None
    installed: Literal["numpy/docs", "numpy/code", "scipy/docs", "scipy/code", "jax/docs", "jax/code"] | None = None
    version: Version = "1"
    weight: Weight | None = None
    files: Annotated[str, Field(min_length=1)] | None = None
    format: Literal["jsonl", "parquet", "text", "lines"] | None = None
    text_key: str = "text"
    shard_bytes: Count | None = None
    validation_path: Location | None = None
    validation_share: Annotated[float, Field(ge=0, lt=1)] | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.path is None) == (self.installed is None):
            raise ValueError("give either `path` or `installed`")
        if self.installed and (keys := sorted(self.model_fields_set & {"version", "files", "format", "text_key"})):
            raise ValueError(f"the package of an installed source decides `{keys[0]}`, so remove that key")
        if self.validation_path and self.validation_share:
            raise ValueError("give `validation_path` or `validation_share`, not both")
        return self


class Tokenizer(Table):
    path: Location | None = None
    hub: Annotated[str, _matching(r"[\w.-]+/[\w.-]+", "expected a Hub name like openai-community/gpt2")] | None = None
    version: Version = "1"
    eos_token: str | None = None
    vocab_size: Count | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.path and self.hub:
            raise ValueError("give `path` or `hub`, not both")
        return self


class RecipeChoice(Table):
    name: Literal["laptop", "gpu", "delphi"] = "laptop"
    seq_len: Annotated[int, Field(ge=2)] | None = None
    compute_dtype: Literal["float32", "bfloat16"] | None = None
    rope_theta: Positive | None = None
    overrides: dict[str, Any] = {}


class Law(Table):
    alpha: Annotated[float, Field(gt=0, lt=1)]
    A: Positive


class FinishedRuns(Table):
    path: Location
    version: Version = "1"
    metric: str | None = None
    where: dict[str, str] = {}


class Sweep(Table):
    sizes: Annotated[int | None, Field(ge=3), BeforeValidator(lambda value: None if value == "all" else value)] = 4
    extra_sizes: Annotated[int, Field(ge=0)] = 3
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    expected: Law | None = None
    table: FinishedRuns | None = None


class Target(Table):
    flops: Positive
    seeds: Seeds | None = None
    batch_size: Count | None = None
    gpus: Count | None = None
    hosts: Count | None = None
    tpu: Slice | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_the_budget(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Target) else {"flops": value}


class Hardware(Table):
    workers: Count | None = None
    cpus: Count | None = None
    gpus: Annotated[int, Field(ge=0)] = 0
    hosts: Count = 1
    tpu: Slice | None = None
    ray: Annotated[str, Field(min_length=1)] | None = None
    flops_per_second: Positive | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.tpu and (self.gpus or self.hosts > 1):
            raise ValueError("a TPU slice fixes its own hosts and chips, so remove `gpus` and `hosts`")
        if self.ray and self.workers:
            raise ValueError("`workers` counts local processes, and Ray has its own; remove one of the two")
        return self


class Ladder(Table):
    """A scaling ladder: text, a recipe, the budgets to sweep and the budgets to forecast."""

    title: str = "Scaling ladder"
    store: Location | None = None
    budgets: Annotated[list[Positive], Field(max_length=MAX_BUDGETS), AfterValidator(_distinct)] = []
    targets: Annotated[list[Target], Field(max_length=MAX_BUDGETS)] = []
    seeds: Seeds = [0]
    metric: Literal["bits_per_byte", "loss"] = "bits_per_byte"
    validation: Annotated[list[Name], Field(min_length=1), AfterValidator(_distinct)] | None = None
    validation_rows: Count | None = None
    sources: Annotated[dict[Name, Source], Field(min_length=1)]
    mixtures: dict[Name, dict[Name, Weight]] = {}
    tokenizer: Tokenizer = Field(default_factory=Tokenizer)
    recipe: RecipeChoice = Field(default_factory=RecipeChoice)
    sweep: Sweep = Field(default_factory=Sweep)
    hardware: Hardware = Field(default_factory=Hardware)

    @property
    def weights(self) -> dict[str, dict[str, float]]:
        """Each mixture's weights, by the mixture's name."""
        own = {name: source.weight for name, source in self.sources.items() if source.weight is not None}
        return self.mixtures or {"mixture": own}

    @property
    def trained(self) -> list[str]:
        """The sources that some mixture trains on."""
        return [name for name in self.sources if any(weights.get(name) for weights in self.weights.values())]

    @property
    def scored(self) -> list[str]:
        """The sources on whose held-out documents every run is scored."""
        return self.validation or self.trained

    @property
    def inputs(self) -> list[str]:
        """Where the outside data is."""
        table = self.sweep.table
        texts = [path for source in self.sources.values() for path in (source.path, source.validation_path)]
        return list(filter(None, [*texts, self.tokenizer.path, table.path if table else None]))

    @field_validator("budgets")
    @classmethod
    def _rise(cls, budgets: list[float]) -> list[float]:
        return sorted(budgets)

    @field_validator("targets")
    @classmethod
    def _rise_without_repeats(cls, targets: list[Target]) -> list[Target]:
        _distinct([target.flops for target in targets])
        return sorted(targets, key=lambda target: target.flops)

    @model_validator(mode="after")
    def _names_match_sources(self) -> Self:
        named = {"validation": self.validation or []} | {f"mixtures.{k}": list(v) for k, v in self.mixtures.items()}
        for key, names in named.items():
            for name in names:
                if name not in self.sources:
                    raise ValueError(f"{key}: there is no source {name!r}. {suggestion(name, self.sources)}")
        for name, source in self.sources.items():
            if self.mixtures and source.weight is not None:
                raise ValueError(f"sources.{name}.weight: the [mixtures] tables give the weights, so remove this one")
            if source.weight is None and not any(name in names for names in named.values()):
                raise ValueError(f"sources.{name}: give it a weight, or list it under `validation`")
            if (
                name in self.trained
                and name in self.scored
                and source.validation_share == 0
                and not source.validation_path
            ):
                raise ValueError(
                    f"sources.{name}.validation_share: nothing is held out to score it on. Raise the share, or list "
                    "other sources under `validation`"
                )
        for name, weights in self.weights.items():
            if not any(weights.values()):
                raise ValueError(f"{f'mixtures.{name}' if self.mixtures else 'sources'}: no weight is above zero")
        return self

    @model_validator(mode="after")
    def _can_give_a_law(self) -> Self:
        if self.sweep.table is None and len(self.budgets) < 3:
            raise ValueError("budgets: a law needs at least 3 budgets, or finished runs under [sweep.table]")
        if self.sweep.table and "metric" not in self.model_fields_set:
            raise ValueError('metric: say which unit the table under [sweep.table] is in, "loss" or "bits_per_byte"')
        return self

    @model_validator(mode="after")
    def _targets_are_one_kind(self) -> Self:
        for index, target in enumerate(self.targets):
            if (target.tpu and (target.gpus or target.hosts)) or (
                self.hardware.tpu and target.hosts and not target.gpus
            ):
                raise ValueError(f"targets[{index}]: a TPU slice fixes its own hosts and chips, so give only `tpu`")
        return self
