"""A ladder file's top level, and the order of its studies. Each study and the kit define their own tables."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from experiments.errors import suggestion
from experiments.runs import Hardware, Source, Tokenizer, Tracking
from experiments.runs.mixture import Stages
from experiments.runs.recipes import RecipeChoice
from experiments.studies.curves.study import ForecastCurves, WatchTable
from experiments.studies.ladder.study import SweepAndForecast, TrainTargets
from experiments.studies.mixture.study import FOUND, GIVEN, Search, SearchMixture
from experiments.studies.settings import InitKey, Sweep, Target
from experiments.studies.study import Study
from experiments.studies.text.study import PrepareText
from experiments.studies.tuning.study import TuneKey, TuneRates
from experiments.studies.variants.settings import VariantTable
from experiments.studies.variants.study import CompareSweeps, CompareTargets
from experiments.tables import Count, Location, Name, Positive, Seeds, Table, Weight, distinct
from experiments.tasks import TaskFile

MAX_BUDGETS = 100
NEEDS_BYTES = 'metric: variants with different tokenizers compare only in "bits_per_byte"'
STUDIES: tuple[type[Study[Any]], ...] = (
    PrepareText,
    SearchMixture,
    TuneRates,
    SweepAndForecast,
    CompareSweeps,
    ForecastCurves,
    TrainTargets,
    CompareTargets,
)
"""In the order in which they run. A new study needs a line here, and a field of `Ladder` for its table."""


class Ladder(Table):
    """Text, a recipe, the budgets to sweep, the targets to train, and the questions to ask on the way."""

    title: str = "Scaling ladder"
    store: Location | None = None
    init: InitKey = None
    budgets: Annotated[list[Positive], Field(max_length=MAX_BUDGETS), AfterValidator(distinct)] = []
    targets: Annotated[list[Target], Field(max_length=MAX_BUDGETS)] = []
    seeds: Seeds = [0]
    metric: Literal["bits_per_byte", "loss"] = "bits_per_byte"
    validation: Annotated[list[Name], Field(min_length=1), AfterValidator(distinct)] | None = None
    validation_rows: Count | None = None
    count_overlap: bool = True
    sources: Annotated[dict[Name, Source], Field(min_length=1)]
    mixtures: dict[Name, dict[Name, Weight]] = {}
    stages: Stages = []
    tokenizer: Tokenizer = Field(default_factory=Tokenizer)
    recipe: RecipeChoice = Field(default_factory=RecipeChoice)
    sweep: Sweep = Field(default_factory=Sweep)
    variants: dict[Name, VariantTable] = {}
    tune: TuneKey = None
    search: Search | None = None
    tasks: dict[Name, TaskFile] = {}
    watch: WatchTable = Field(default_factory=WatchTable)
    tracking: Tracking | None = None
    hardware: Hardware = Field(default_factory=Hardware)

    _digest: str = ""
    """Of the file's keys and values, which are the same wherever it lies."""

    @cached_property
    def weights(self) -> dict[str, dict[str, float]]:
        """Each mixture's weights by its name, but for the one that a search will find."""
        own = {name: source.weight for name, source in self.sources.items() if source.weight is not None}
        return {GIVEN: own} | self.mixtures if self.search else self.mixtures or {"mixture": own}

    @cached_property
    def trained(self) -> list[str]:
        """The sources that some run may train on."""
        every = [*self.weights.values(), *self._later_weights.values()]
        names = {name for weights in every for name, weight in weights.items() if weight}
        names.update(self.weights[GIVEN] if self.search else ())
        return [name for name in self.sources if name in names]

    @property
    def scored(self) -> list[str]:
        """The sources on whose held-out documents every run is scored."""
        return self.validation or self.trained

    @property
    def cleaned_against(self) -> set[str]:
        tables: list[Source | VariantTable] = [*self.sources.values(), *self.variants.values()]
        return {name for table in tables if table.clean for name in table.clean.against}

    @property
    def _later_weights(self) -> dict[str, dict[str, float]]:
        owners = {"": self.stages} | {f"variants.{name}.": v.stages or [] for name, v in self.variants.items()}
        return {
            f"{owner}stages[{index}].weights": stage.weights
            for owner, stages in owners.items()
            for index, stage in enumerate(stages)
        }

    @field_validator("budgets")
    @classmethod
    def _rise(cls, budgets: list[float]) -> list[float]:
        return sorted(budgets)

    @field_validator("targets")
    @classmethod
    def _without_repeats(cls, targets: list[Target]) -> list[Target]:
        models = (
            target.model_dump(include={"width", "params", "tokens", "serve_tokens", "batch_size"}) for target in targets
        )
        distinct([(target.flops, *model.values()) for target, model in zip(targets, models, strict=True)])
        return targets

    @model_validator(mode="after")
    def _names_match_sources(self) -> Self:
        weights = {f"mixtures.{name}": each for name, each in self.mixtures.items()} | self._later_weights
        named = {"validation": self.validation or []} | {key: list(each) for key, each in weights.items()}
        for key, names in named.items():
            for name in names:
                if name not in self.sources:
                    raise ValueError(f"{key}: there is no source {name!r}. {suggestion(name, self.sources)}")
        mentioned = {name for names in named.values() for name in names} | self.cleaned_against
        for name, source in self.sources.items():
            if self.mixtures and not self.search and source.weight is not None:
                raise ValueError(f"sources.{name}.weight: the [mixtures] tables give the weights, so remove this one")
            if source.weight is None and name not in mentioned:
                raise ValueError(f"sources.{name}: give it a weight, or list it under `validation`")
        if self.search or not self.mixtures:
            weights["sources"] = next(iter(self.weights.values()))
        for key, each in weights.items():
            if not any(each.values()):
                raise ValueError(f"{key}: no weight is above zero")
        return self

    @model_validator(mode="after")
    def _source_keys_have_an_effect(self) -> Self:
        trained, scored = set(self.trained), set(self.scored)
        for name, source in self.sources.items():
            if name in trained and name in scored and source.validation_share == 0 and not source.validation_path:
                raise ValueError(
                    f"sources.{name}.validation_share: nothing is held out to score it on. Raise the share, or list "
                    "other sources under `validation`"
                )
            if source.clean and (name not in trained or name in source.clean.against):
                raise ValueError(f"sources.{name}.clean: only training text is cleaned, and only against other text")
            for key in sorted(source.model_fields_set & {"unique_tokens", "max_epochs", "min_share", "max_share"}):
                if name not in trained:
                    raise ValueError(f"sources.{name}.{key}: no run trains on this source")
                if key.endswith("_share") and not (self.search and name in self.weights[GIVEN]):
                    raise ValueError(f"sources.{name}.{key}: it bounds the search, so it needs [search] and a weight")
        return self

    @model_validator(mode="after")
    def _has_something_to_do(self) -> Self:
        table = self.sweep.table
        if table is None and 0 < len(self.budgets) < 3:
            raise ValueError("budgets: a law needs at least 3 budgets, or finished runs under [sweep.table]")
        if not (self.budgets or table or self.targets or (self.search and self.search.flops)):
            raise ValueError("budgets: give at least 3 budgets to sweep, or `targets` to train, or both")
        if not (self.budgets or table) and (keys := sorted(self.sweep.model_fields_set - {"expected"})):
            raise ValueError(f"sweep.{keys[0]}: there is no sweep without `budgets`")
        if table and "metric" not in self.model_fields_set:
            raise ValueError('metric: say which unit the table under [sweep.table] is in, "loss" or "bits_per_byte"')
        if table and (self.tune or self.search):
            raise ValueError("sweep.table: its runs have their own rates and weights, so remove [tune] and [search]")
        if self.tune and not (self.budgets or self.targets):
            raise ValueError("tune: there are no `budgets` or `targets` to tune for")
        return self

    @model_validator(mode="after")
    def _variants_can_be_compared(self) -> Self:
        if self.search and (reserved := sorted(self.mixtures.keys() & {GIVEN, FOUND})):
            raise ValueError(f"mixtures.{reserved[0]}: [search] makes a mixture of that name, so rename this one")
        if self.search and len(self.weights[GIVEN]) < 2:
            raise ValueError("search: there is nothing to mix. Give at least 2 sources a weight")
        known = [*self.weights, FOUND] if self.search else list(self.weights)
        for name, variant in self.variants.items():
            if variant.mixture is None and len(self.mixtures) > 1:
                raise ValueError(f"variants.{name}.mixture: there are several, so name one of {', '.join(known)}")
            if variant.mixture and variant.mixture not in known:
                raise ValueError(
                    f"variants.{name}.mixture: there is no such mixture. {suggestion(variant.mixture, known)}"
                )
        unused = self.mixtures.keys() - {variant.mixture for variant in self.variants.values()}
        if self.variants and unused and (len(self.mixtures) > 1 or self.search):
            raise ValueError(f"mixtures.{min(unused)}: no variant names it, so nothing would train on it")
        if self.metric == "loss" and len({v.tokenizer_over(self.tokenizer) for v in self.variants.values()}) > 1:
            raise ValueError(NEEDS_BYTES)
        return self

    @model_validator(mode="after")
    def _targets_suit_the_hardware(self) -> Self:
        for index, target in enumerate(self.targets):
            if self.hardware.tpu and target.hosts and not target.gpus:
                raise ValueError(f"targets[{index}]: a TPU slice fixes its own hosts and chips, so give only `tpu`")
        return self
