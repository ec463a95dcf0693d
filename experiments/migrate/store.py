"""The migration of a whole store. Each part can be done twice, so after a kill it simply starts again."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from marin_steps import StepRunner
from marin_steps.migration import Migration, StoredStep

from experiments.errors import LadderError
from experiments.files import exists, read_bytes, write_whole
from experiments.migrate.aliases import Aliaser
from experiments.migrate.chat_models import note_chat_models
from experiments.migrate.forms import class_of, plain
from experiments.migrate.requests import choice_request
from experiments.migrate.results import fine_tuning_result, run_result
from experiments.runs.migrated import Migrated, is_old_run, read_migration
from experiments.runs.staleness import TOOLKIT_PACKAGES
from experiments.wording import counted, first_few

_OLD_RESULTS = "migration-results.json"


def migrate_store(location: str, rescore: bool = False) -> list[str]:
    """Says what was done, and what the new defaults will change. With `rescore`, all scores are checked for leaks."""
    store = StepRunner(location).prefix
    if not exists(store):
        raise LadderError(f"There is no store at {store}.")
    migration = Migration(store)
    steps = {step.key: step for step in migration.steps()}
    if active := [key for key, step in steps.items() if step.is_active]:
        raise LadderError(f"Another command is building {first_few(active)}. Stop it, or let it end, and then migrate.")
    steps = _with_old_results(store, steps)
    runs = list(filter(_is_finished_old_run, steps.values()))
    interrupted = {
        key: _own_code(step) for key, step in steps.items() if is_old_run(step.name) and not step.is_finished
    }
    obstacle = _why_scores_are_kept(steps, runs)
    unchecked = _scored(steps) if obstacle else []
    fingerprints: dict[str, str] = {}
    with contextlib.suppress(LadderError):  # If it was migrated before, what was decided then stands.
        earlier = read_migration(store)
        fingerprints, interrupted, unchecked = earlier.fingerprints, earlier.interrupted, earlier.unchecked
    unchecked = [] if rescore else unchecked

    aliaser = Aliaser(migration, steps, can_rescore=not unchecked)
    aliaser.alias_all()
    aliaser.add_token_counts()
    migration.commit()
    for step in runs:
        migration.replace_result(step.key, fine_tuning_result(step) if step.name == "sft/run" else run_result(step))
    migration.accept_code(TOOLKIT_PACKAGES)
    note_chat_models(store, steps, aliaser.kept)
    fingerprints |= {str(step.fingerprint): aliaser.kept.get(step.key, step.key) for step in runs}
    Migrated(fingerprints, interrupted, unchecked).write(store)

    done = f"Migrated {counted(len(runs), 'finished run')} and {len(interrupted)} interrupted. No checkpoint was moved."
    changes = [f"- {change}" for change in _changes(steps, runs, obstacle if unchecked else None)]
    return [
        done,
        "The change in the toolkit's own code is accepted.",
        "",
        "What the new defaults will change:",
        *changes,
    ]


def _is_finished_old_run(step: StoredStep) -> bool:
    """One that was built again since an earlier migration has today's config."""
    return is_old_run(step.name) and class_of(step.config) in ("TrainingRun", "Tuning")


def _with_old_results(store: str, steps: Mapping[str, StoredStep]) -> dict[str, StoredStep]:
    """The aliases are made from the runs' old results, so a copy of those is kept before they are replaced."""
    file = f"{store}/{_OLD_RESULTS}"
    try:
        old = json.loads(read_bytes(file)) if exists(file) else {}
    except ValueError:
        raise LadderError(f"{file} is damaged. Delete it. Runs that were migrated stay so.") from None
    runs = {key: step for key, step in steps.items() if _is_finished_old_run(step)}
    old |= {key: run.result for key, run in runs.items() if {"scores", "loss_after"} & run.result["fields"].keys()}
    write_whole(file, json.dumps(old).encode())
    others = {key: step for key, step in steps.items() if key not in runs}
    return others | {key: replace(run, result=old[key]) for key, run in runs.items() if key in old}


def _own_code(step: StoredStep) -> list[str]:
    """What `code_identity` gave each class of the user's, if that used all their code or all of its own file."""
    own = {part: digest for part, digest in step.code.items() if ":" in part and not part.startswith(TOOLKIT_PACKAGES)}
    digests = set()
    for part in own:
        module, _, name = part.rpartition(":")
        for used in own, {key: digest for key, digest in own.items() if key.startswith(f"{module}:")}:
            parts = sorted([key.rpartition(":")[2], digest] for key, digest in used.items())
            digests.add(hashlib.sha256(json.dumps([name, parts], separators=(",", ":")).encode()).hexdigest()[:16])
    return sorted(digests)


def _scored(steps: Mapping[str, StoredStep]) -> list[str]:
    """The keys of the token caches in use, and the digests of the tasks that were scored."""
    caches = {key for step in steps.values() for key in step.inputs if key.startswith("tokens/")}
    tasks = {plain(step.config)["task"]["digest"] for step in steps.values() if class_of(step.config) == "TaskConfig"}
    return sorted(caches | tasks)


def _why_scores_are_kept(steps: Mapping[str, StoredStep], runs: list[StoredStep]) -> str | None:
    """Scoring again without the leaked text must not make anything train."""
    of_text = [run for run in runs if run.name.startswith("runs/")]
    if not all(run.is_intact for run in of_text):
        return "the weights of some runs were deleted"
    scored = [*of_text, *(step for step in steps.values() if step.name.startswith("scores/"))]
    caches = {key for step in scored for key in step.inputs if key.startswith("tokens/")}
    if not all(key in steps and steps[key].is_intact for key in caches):
        return "some token caches were deleted"
    if any(step.is_finished and choice_request(step) for step in steps.values()):
        return "studies chose their runs by these scores"
    return None


def _changes(steps: Mapping[str, StoredStep], runs: list[StoredStep], obstacle: str | None) -> Iterator[str]:
    configs = [plain(run.config) for run in runs if class_of(run.config) == "TrainingRun"]
    if obstacle:
        yield (
            "Scores now leave out text that is also in the training text. This store keeps its old scores, because "
            f"{obstacle}. `delphi migrate STORE --rescore` makes them again, which may train runs."
        )
    else:
        yield (
            "Scores now leave out text that is also in the training text. Where there is some, the stored weights are "
            "scored again, and the scores and forecasts move."
        )
    if any(step.name.startswith("forecasts/") for step in steps.values()):
        yield (
            "A budget now buys the size with the best forecast. If scores or targets change, that may be "
            "another width. To keep a trained target, name it as { width, tokens }, which is the same run."
        )
    if reseeded := sum(bool(config["seed"]) and config["seed"] != config["data"]["seed"] for config in configs):
        yield (
            f"A seed other than 0 now has its own order of rows, so a ladder will train {counted(reseeded, 'run')} "
            "anew in that order. The old ones stay in their folders."
        )
    yield "Variants whose optimizers differ are now tuned, which trains new runs. `tune = false` keeps the old ones."
    yield "A close verdict now gets up to 3 more seeds. `sweep.extra_seeds = 0` turns that off."
    yield "A stale step now stops the command, until you give `--stale rebuild` or `--stale accept`."
    yield "`delphi plan` shows what would be trained. CHANGELOG.md has the other upgrade steps."
