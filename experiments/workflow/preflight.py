"""What can be known to fail before anything is trained. `delphi plan` and `delphi run` both say it."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from marin_data import DataError, NoEosError, TextEncoder, TextFiles, check_dataset, check_text

from experiments.errors import LadderError, trainer_errors
from experiments.files import is_url
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.runs import Corpus, Part, Run, Source
from experiments.runs.corpus import hub_config
from experiments.runs.parts import untaken_settings
from experiments.studies.study import State
from experiments.tasks import read_task, too_long
from experiments.workflow.variants import variant_tables
from experiments.workflow.walk import Workflow

# Such a file has no more tokens than bytes.
_PLAIN_SUFFIXES = (".jsonl", ".json", ".txt", ".md", ".csv", ".tsv")


def preflight(workflow: Workflow, state: State, runs: Iterable[Run]) -> list[str]:
    """Raises what would stop `runs`, and gives notes on what would not. Missing files and hardware are the runner's."""
    ladder, lab = workflow.ladder, workflow.lab
    _check_store_is_apart(workflow)
    notes = [*(ladder.tracking.lacking() if ladder.tracking else ()), *_idle_overrides(workflow)]

    corpora = workflow.corpora
    waiting = {name for corpus in corpora for name, cache in corpus.caches.items() if not lab.is_finished(cache)}
    listings = {name: _look_at(workflow, name, source) for name, source in ladder.sources.items() if name in waiting}
    for name, listing in listings.items():
        notes += [f"sources.{name}: {warning}" for warning in listing.warnings] if listing else []
        for corpus in corpora:
            _check_filter(name, corpus.sources[name], listing.first_document if listing else "")
    if not state.source_tokens:
        bounds = {name: _most_tokens(source, listings.get(name)) for name, source in ladder.sources.items()}
        known = {name: most for name, most in bounds.items() if most}
        workflow.check(replace(state, source_tokens=dict.fromkeys(corpora, known)))

    for corpus in corpora:
        with _tokenizer_of(workflow, corpus) as tokenizer:
            if tokenizer and waiting:
                _check_tokenizer(corpus, tokenizer)
            if tokenizer:
                notes += _task_notes(workflow, corpus, tokenizer)
    return [*dict.fromkeys(notes), *_mesh_notes(workflow, runs)]


def missing_inputs(workflow: Workflow) -> list[str]:
    """The files and folders that the ladder names, and that are not on this machine. URLs are not looked up."""
    table = workflow.ladder.sweep.table
    paths = [path for source in workflow.ladder.sources.values() for path in (source.path, source.validation_path)]
    paths += [*(corpus.settings.path for corpus in workflow.corpora), table.path if table else None]
    return [path for path in paths if path and not is_url(path) and not os.path.exists(path)]


def _idle_overrides(workflow: Workflow) -> Iterator[str]:
    for name, variant in variant_tables(workflow.ladder).items():
        choice = variant.laid_over(workflow.ladder.recipe)
        if not (choice.overrides and (choice.optimizer or choice.schedule)):
            continue
        idle = untaken_settings(choice.optimizer or Part(), choice.schedule or Part()) & choice.overrides.keys()
        if idle:
            yield (
                f"overrides: the optimizer and the schedule of {name!r} do not take {', '.join(sorted(idle))} from the "
                "recipe. Their own fields go in their tables, as in optimizer = { name = ..., beta1 = 0.8 }."
            )


def _is_here(path: str | None) -> bool:
    return path is not None and not is_url(path) and os.path.exists(path)


def _check_store_is_apart(workflow: Workflow) -> None:
    store = workflow.lab.runner.prefix
    for name, source in workflow.ladder.sources.items():
        if source.path and Path(os.path.normpath(store)).is_relative_to(os.path.normpath(source.path)):
            raise LadderError(
                f"sources.{name}.path: the store, {store}, lies inside it, and could be read as text. "
                "Give the text a folder of its own, or move the store."
            )


def _look_at(workflow: Workflow, name: str, source: Source) -> TextFiles | None:
    """Lists a source's files and reads its first records."""
    try:
        if source.hub and not workflow.lab.is_finished(workflow.corpora[0].texts[name]):
            check_dataset(hub_config(source, workflow.lab.runner.prefix))
        if _is_here(source.path) and (source.validation_path is None or _is_here(source.validation_path)):
            return check_text(source.text(str(source.path), source.validation_path))
    except DataError as error:
        is_whole_folder = os.path.isdir(source.path or "") and not source.files
        hint = " To read only some of the folder, give a glob as the source's `files`." if is_whole_folder else ""
        raise LadderError(f"sources.{name}: {error}{hint}") from error
    return None


def _check_filter(name: str, source: Source, document: str) -> None:
    if not (document and source.clean and source.clean.filter):
        return
    try:
        verdict = source.clean.filter(document)
    except Exception as error:
        raise LadderError(f"clean.filter: on the first document of {name}, it raised {error!r}.") from error
    if not isinstance(verdict, bool | np.bool_):
        raise LadderError(f"clean.filter: it must return True or False, and returned {verdict!r:.40} for {name}.")


def _most_tokens(source: Source, listing: TextFiles | None) -> int | None:
    """A bound from above, which is enough to refuse too many epochs before the text is tokenized."""
    is_plain = listing and not source.template and all(file.endswith(_PLAIN_SUFFIXES) for file in listing.train)
    bounds = source.unique_tokens, listing.bytes + len(listing.train) if listing and is_plain else None
    return min(filter(None, bounds), default=None)


@contextmanager
def _tokenizer_of(workflow: Workflow, corpus: Corpus) -> Iterator[str | None]:
    """Where it can be read now, if anywhere."""
    settings, lab = corpus.settings, workflow.lab
    if _is_here(settings.path) or (settings.own_size and lab.is_finished(corpus.tokenizer)):
        yield lab.runner.path(corpus.tokenizer)
    elif settings.own_size and not settings.train:
        with tempfile.TemporaryDirectory() as scratch:
            write_byte_tokenizer(ByteTokenizer(scratch))
            yield scratch
    else:
        finished = (cache for cache in corpus.caches.values() if lab.is_finished(cache))
        yield next((f"{lab.runner.path(cache)}/tokenizer" for cache in finished), None)


def _check_tokenizer(corpus: Corpus, location: str) -> None:
    try:
        encoder = TextEncoder(location, corpus.settings.eos_token)
    except NoEosError as error:  # Its advice is to do without, but a ladder always ends its documents.
        raise LadderError(f"tokenizer.eos_token: {error.finding}") from error
    except DataError as error:
        raise LadderError(f"tokenizer: {error}") from error
    if encoder.eos_id is None:
        raise LadderError("tokenizer.eos_token: the tokenizer names no token that ends a text, so name one of its own.")
    if (size := encoder.vocab_size) > (declared := corpus.settings.vocab_size or size):
        raise LadderError(f"tokenizer.vocab_size: {declared} is less than the tokenizer's {size}.")


def _task_notes(workflow: Workflow, corpus: Corpus, tokenizer: str) -> Iterator[str]:
    variants = workflow.start.variants
    for seq_len in sorted({variant.recipe.seq_len for variant in variants if variant.data.corpus is corpus}):
        for name, task in variants[0].scoring.tasks.items():
            lengths = too_long(tokenizer, items := read_task(task), seq_len)
            if lengths.left_out == len(items):
                raise LadderError(f"tasks.{name}: no answer fits in a row of {seq_len} tokens. Raise recipe.seq_len.")
            yield from (f"tasks.{name}: {note}" for note in lengths.notes())


def _mesh_notes(workflow: Workflow, runs: Iterable[Run]) -> Iterator[str]:
    """Raises for a run that cannot be laid out on its devices. One host's CPUs always serve."""
    idle = []
    for run in runs:
        wants = workflow.lab.resources(run)
        if (devices := wants.hosts * int(wants.tpu_chips or wants.gpus or 1)) <= 1:
            continue
        from marin_train import check_mesh

        with trainer_errors(f"runs/{run.name} cannot train on {wants}. "):
            used = check_mesh(run.train_config(), run.seq_len, devices, wants.hosts)
        if used < devices:
            idle.append(f"{run.name} ({used} of {devices})")
    if idle:
        yield f"Some runs are too small to use all their devices: {', '.join(dict.fromkeys(idle))}."
