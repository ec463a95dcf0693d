"""Giving each stored step the name and the config by which today's release asks for it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from graphlib import TopologicalSorter

from marin_scaling import ModelForecast
from marin_steps.migration import Migration, StoredStep, canonical

from experiments.migrate import requests
from experiments.migrate.chat_models import settings_requests
from experiments.migrate.forms import Json, class_of, instance, key_in, mapping, path_of, plain, result_of
from experiments.migrate.requests import Request
from experiments.migrate.results import final_scores, sweep_record
from experiments.runs.results import Scores
from experiments.sft.chats import CHATS

_TOOLKITS_STEPS = "runs/", "trunks/", "scores/", "task-scores/", "forecasts", "sft/run"


class Aliaser:
    """With `can_rescore`, scores that an earlier release may have got wrong are dropped, and so made again."""

    def __init__(self, migration: Migration, steps: Mapping[str, StoredStep], can_rescore: bool) -> None:
        self._migration, self._steps, self._can_rescore = migration, steps, can_rescore
        self.kept: dict[str, str] = {}
        """From the key of each aliased step, to the key that is kept among its duplicates."""
        self._asked: dict[str, str] = {}
        self._runs: dict[str, Request] = {}
        self._final_scores: dict[str, str] = {}

    def alias_all(self) -> None:
        """Inputs come first. Of steps that turn out to be one, an intact one comes first, and is kept."""
        finished = {key: step for key, step in self._steps.items() if step.is_finished}
        order = TopologicalSorter({key: finished.keys() & step.inputs for key, step in finished.items()})
        order.prepare()
        while order.is_active():
            ready = sorted(order.get_ready(), key=lambda key: (not finished[key].is_intact, key))
            for key in ready:
                self._alias(finished[key])
            order.done(*ready)

    def _alias(self, step: StoredStep) -> None:
        config = requests.with_keys_replaced(step.config, self.kept)
        old = config["fields"] if class_of(config) else {}
        match class_of(config) if step.name.startswith(_TOOLKITS_STEPS) else None:
            case "TrainingRun":
                self._run(step, old)
            case "Tuning":
                self._fine_tuning(step, old)
            case "ScoresConfig":
                self._scores(step, old)
            case "TaskConfig":
                self._task_scores(step, old)
            case "AnalysisConfig" if step.inputs and "tuple" in old["runs"]:
                self._analysis(step, old)
            case "Question" if step.name.startswith("forecasts-of-models/"):
                self._size_forecasts(step, old)
            case "StoredScores" | "ScoreText" | "ScoreTask" | "Training":
                pass  # The first only repeats its run's result, and the others are today's.
            case _:
                inputs = [self.kept.get(key, key) for key in step.inputs]
                if choice := requests.choice_request(step):
                    self._ask(step, choice)
                elif self.kept.keys() & step.inputs:
                    self._ask(step, Request(step.name, config, step.version, inputs))

    def _ask(self, step: StoredStep, request: Request) -> None:
        self.kept[step.key] = key = self._asked.setdefault(request.text, step.key)
        self._migration.alias(request.name, request.version, request.config, request.inputs, key)

    def _forget(self, request: Request) -> None:
        self._migration.alias(request.name, request.version, request.config, request.inputs, None)

    def _add(self, request: Request, result: object) -> str:
        if request.text not in self._asked:
            asked = request.name, request.version, request.config, request.inputs
            self._asked[request.text] = self._migration.add_result(*asked, result)
        return self._asked[request.text]

    def _run(self, step: StoredStep, old: dict[str, Json]) -> None:
        self._ask(step, run := requests.run_request(step, old))
        key = self.kept[step.key]
        self._runs[key] = run
        data = plain(old["data"])
        if data["validation"]:
            caches = {name: data["components"][name]["cache_path"] for name in data["validation"]}
            held_out = {*data["held_out"], *requests.sources_trained_on(old["data"])} & caches.keys()
            by_source = {name.removeprefix("tokens/"): path for name, path in caches.items()}
            scored = by_source, [name.removeprefix("tokens/") for name in held_out], old["validation_rows"]
            request = requests.scores_request(_folder(run), requests.run_weights(key), run, *scored)
            if self._may_be_miscounted(caches):
                self._forget(request)
            else:
                self._final_scores[step.key] = self._add(request, final_scores(step))

    def _scores(self, step: StoredStep, old: dict[str, Json]) -> None:
        key, fields = key_in(old["run"]["fields"]["folder"]), plain({"fields": old})
        if run := self._runs.get(key):
            scored = fields["caches"], fields["held_out"], fields["rows"], fields["max_bytes"]
            request = requests.scores_request(_folder(run), requests.run_weights(key), run, *scored)
            if self._may_be_miscounted(fields["caches"]):
                self._forget(request)
            else:
                self._ask(step, request)

    def _task_scores(self, step: StoredStep, old: dict[str, Json]) -> None:
        """Earlier releases scored the wrong text where a token spans the end of the context."""
        if run := self._runs.get(key_in(old["run"]["fields"]["folder"])):
            request = requests.task_request(step, old, run)
            if self._can_rescore:
                self._forget(request)
            else:
                self._ask(step, request)

    def _may_be_miscounted(self, caches: Mapping[str, str]) -> bool:
        """Earlier releases could miscount the bytes of text under a tokenizer from outside."""
        if not self._can_rescore:
            return False
        built = filter(None, (self._steps.get(key_in(path)) for path in caches.values()))
        inputs = [self._steps.get(key) for cache in built for key in cache.inputs]
        return any(each and each.name.startswith("tokenizers/") and each.config == {"adopted": True} for each in inputs)

    def _fine_tuning(self, step: StoredStep, old: dict[str, Json]) -> None:
        self._ask(step, run := requests.fine_tuning_request(step, old))
        tuned, caches = plain(step.result), {CHATS: plain(old["data"])["components"][CHATS]["cache_path"]}
        before = requests.scores_request("base", requests.base_weights(old), run, caches, [CHATS])
        after = requests.scores_request(_folder(run), requests.run_weights(self.kept[step.key]), run, caches, [CHATS])
        self._add(before, Scores(tuned["loss_before"]))
        self._add(after, Scores(tuned["loss_after"]))
        for request, settings in settings_requests(step, self._steps, self.kept):
            self._add(request, settings)

    def _analysis(self, step: StoredStep, old: dict[str, Json]) -> None:
        """It read its runs' results. Keeping it keeps the model that it chose for each budget."""
        rows = [row["fields"] for row in step.config["fields"]["runs"]["tuple"] if class_of(row) == "FinishedRun"]
        keys = [row["result"]["result"].strip("<>") for row in rows]
        if not keys or not all(key in self._final_scores for key in keys):
            return
        records = [
            sweep_record(self._steps[key], old["label"], row["budget"], old["metric"])
            for key, row in zip(keys, rows, strict=True)
        ]
        in_the_suite = [
            instance(
                "ScoredRun",
                record=canonical(replace(record, metric=math.nan, seed=None, unique_tokens=None)),
                scores=result_of(self._final_scores[key]),
            )
            for key, record in zip(keys, records, strict=True)
        ]
        for runs in canonical(tuple(records)), {"tuple": in_the_suite}:
            self._ask(step, Request(step.name, instance("AnalysisConfig", **old | {"runs": runs})))

    def _size_forecasts(self, step: StoredStep, old: dict[str, Json]) -> None:
        """Earlier releases trained the first size listed. If that run exists, it stays the choice."""
        model, expected = plain(old["models"])[0], plain(step.result)[0]
        if len(plain(old["models"])) > 1 and model["tokens"] in self._trained_tokens:
            arguments = mapping({"records": old["records"], "models": old["models"]})
            self._add(Request(step.name.replace("models", "sizes", 1), arguments), [ModelForecast(**model, **expected)])

    @cached_property
    def _trained_tokens(self) -> set[int]:
        designs = [plain(s.config)["candidate"] for s in self._steps.values() if class_of(s.config) == "TrainingRun"]
        return {each["batch_size"] * each["train_steps"] * each["seq_len"] for each in designs if "seq_len" in each}

    def add_token_counts(self) -> None:
        """Of the caches that were deleted, so that none is built again only to be counted."""
        counts: dict[str, int] = {}
        for step in self._steps.values():
            if class_of(step.config) == "CensusConfig":
                tokens, paths = plain(step.result)["tokens"], plain(step.config)["trained"]
                found = {paths[name]: count for name, count in tokens.items()}
            elif class_of(step.config) == "TrainingRun":
                components = plain(step.config["fields"]["data"])["components"]
                uses = plain(step.result)["sources"]
                found = {components[use["name"]]["cache_path"]: use["available_tokens"] for use in uses}
            else:
                continue
            # A run may have been limited to a part of a source.
            counts |= {key_in(path): max(count, counts.get(key_in(path), 0)) for path, count in found.items()}
        for key, count in counts.items():
            if key not in self._steps or not self._steps[key].is_intact:
                source = key.removeprefix("tokens/").rpartition("/")[0]
                self._add(Request(f"token-counts/{source}", path_of(key)), count)


def _folder(run: Request) -> str:
    return run.name.removeprefix("runs/")
