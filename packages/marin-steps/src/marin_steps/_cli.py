"""The `marin-steps` command."""

import contextlib
import dataclasses
import fnmatch
import importlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any

import click

from marin_steps._backends.local import LocalWorkers
from marin_steps._backends.ray_cluster import Ray
from marin_steps._backends.slurm_cluster import Slurm
from marin_steps._display import views
from marin_steps._engine.backend import Backend
from marin_steps._errors import StepError, describe, describe_at, is_storage_error
from marin_steps._files import resolve_prefix
from marin_steps._identity.step import ArtifactStep
from marin_steps._planning.graph import as_steps, in_order
from marin_steps._planning.staleness import OnStale
from marin_steps._runner import StepRunner
from marin_steps._secrets import without_secrets
from marin_steps._store.formats import split_key
from marin_steps._store.patterns import path_of
from marin_steps._summary import Entry

Steps = list[ArtifactStep[Any]]


def owner_of(pipeline: str) -> str:
    """A name for the pipeline that is the same from any folder."""
    if os.path.isfile(pipeline):
        return os.path.realpath(pipeline)
    source, _, name = pipeline.removesuffix("()").rpartition(":")
    file = source.removesuffix(".py") + ".py"
    return f"{os.path.realpath(file) if os.path.isfile(file) else source}:{name}"


def load(pipeline: str, store: str | None) -> Steps:
    """The steps of `module:function`, of `path/to/file.py:function`, or of a file that another package can read."""
    suffix = os.path.splitext(pipeline)[1].removeprefix(".").lower()
    for reader in metadata.entry_points(group="marin_steps.pipelines", name=suffix) if suffix.isalnum() else ():
        try:
            return [step.lower() for step in as_steps(reader.load()(pipeline, resolve_prefix(store)))]
        except StepError:
            raise
        except Exception as error:
            raise StepError(f"Cannot load {pipeline}: {error}") from error
    if os.path.isfile(pipeline) and suffix != "py":
        raise StepError(f"No installed package reads {pipeline} as a pipeline. Install one, or give module:function.")
    return _load_function(pipeline)


def _load_function(pipeline: str) -> Steps:
    source, _, name = pipeline.removesuffix("()").rpartition(":")
    if not source or not name.isidentifier():
        raise StepError(f"{pipeline!r} is not of the form module:function, as in pipeline:build.")
    folder = os.getcwd()
    if source.endswith(".py") or os.sep in source:
        file = source.removesuffix(".py") + ".py"
        if not os.path.isfile(file):
            raise StepError(f"There is no file {file}.")
        folder, source = os.path.split(os.path.abspath(file).removesuffix(".py"))
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(source)
        if not hasattr(module, name):
            raise StepError(f"{getattr(module, '__file__', source)} has nothing called {name}.")
        found = getattr(module, name)
        found = found() if callable(found) else found
        return [step.lower() for step in as_steps(found.values() if isinstance(found, Mapping) else found)]
    except StepError:
        raise
    except Exception as error:
        raise StepError(f"Cannot load {pipeline}: {describe_at(error, folder)}") from error


def select(steps: Steps, patterns: Sequence[str], store: str | None) -> Steps:
    """The steps, or their dependencies, that match by name, name@version, key or the start of a fingerprint."""
    everything, runner = list(dict.fromkeys(in_order(steps))), StepRunner(store)
    chosen: Steps = []
    for pattern in patterns:
        matches = [step for step in everything if any(_matches(pattern, key) for key in {step._key, runner.key(step)})]
        if not matches:
            import difflib

            near = difflib.get_close_matches(pattern, {step.name for step in everything}, n=1)
            raise StepError(f"No step matches {pattern!r}." + "".join(f" Did you mean {name}?" for name in near))
        chosen += matches
    return list(dict.fromkeys(chosen))


def _matches(pattern: str, key: str) -> bool:
    name, version, digits = split_key(key)
    is_named = any(fnmatch.fnmatchcase(label, pattern) for label in (name, f"{name}@{version}", key))
    return is_named or (len(pattern) >= 6 and digits.startswith(pattern[:12]))


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except Exception as error:
            if isinstance(error, StepError) or is_storage_error(error):
                raise click.ClickException(describe(error)) from error
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="marin-steps")
def main() -> None:
    """Plan, run and inspect cached steps.

    PIPELINE is module:function or file.py:function, where the function takes no arguments and returns steps.
    STEP is a name, name@version, a glob of either, or the start of a fingerprint.
    """


pipeline_argument = click.argument("pipeline")
store_option = click.option("--store", metavar="PREFIX", help="Default: $MARIN_PREFIX, else ./marin-store.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stale_option = click.option(
    "--stale",
    type=click.Choice(["error", "rebuild", "accept", "warn"]),
    default="error",
    show_default=True,
    help="What to do about stale steps.",
)


def backend_options(command: Callable[..., None]) -> Callable[..., None]:
    workers = click.option("--workers", type=click.IntRange(1), metavar="N", help="Use N worker processes.")
    ray = click.option("--ray", metavar="ADDRESS", help='Use the Ray cluster there, or "local" to start one.')
    slurm = click.option(
        "--slurm", is_flag=True, help="Submit a Slurm job for each step, and with --workers N at once."
    )
    sbatch = click.option("--sbatch", metavar="OPTION", multiple=True, help="For each job, as in --sbatch=--time=60.")
    return workers(ray(slurm(sbatch(command))))


def _backend(workers: int | None, ray: str | None, slurm: bool, sbatch: tuple[str, ...]) -> Backend | None:
    if ray and (workers or slurm or sbatch):
        raise click.UsageError(f"Give {'--workers' if workers else '--slurm'} or --ray, not both.")
    if slurm or sbatch:
        return Slurm(options=sbatch, max_jobs=workers) if workers else Slurm(options=sbatch)
    return Ray(None if ray == "local" else ray) if ray else LocalWorkers(workers) if workers else None


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(without_secrets(line))


def _plan_lines(entries: list[Entry]) -> Iterator[str]:
    yield from (f"{entry.state:<7}{entry}".replace("\n", "\n     ") for entry in entries)
    counts = Counter(entry.state for entry in entries)
    yield f"{counts['build']} to build, {counts['stale']} stale, {counts['cached']} cached"


def _run(
    steps: Steps,
    rebuild: Steps,
    owner: str,
    store: str | None,
    stale: OnStale,
    as_json: bool,
    **where: Any,
) -> None:
    runner = StepRunner(store, _backend(**where), on_stale=stale, owner=owner)
    try:
        # Ray reports a lost node on standard output, which is for the result alone.
        with contextlib.redirect_stdout(sys.stderr), runner._backend:
            summary = runner.run(steps, rebuild=rebuild)
    except StepError as error:
        if as_json and error.summary:
            click.echo(json.dumps(dataclasses.asdict(error.summary)))
        raise
    click.echo(json.dumps(dataclasses.asdict(summary)) if as_json else summary)


@main.command()
@pipeline_argument
@store_option
@click.option("--strict", is_flag=True, help="Fail if a step is stale, as for CI.")
@json_option
def plan(pipeline: str, store: str | None, strict: bool, as_json: bool) -> None:
    """Say what is cached, stale or to be built, and why."""
    entries = StepRunner(store).plan(load(pipeline, store))
    _print([json.dumps(list(map(dataclasses.asdict, entries)))] if as_json else _plan_lines(entries))
    if strict and any(entry.state == "stale" for entry in entries):
        raise StepError("Some steps are stale. Use `run --stale rebuild`, or `run --stale accept`.")


@main.command()
@pipeline_argument
@click.argument("patterns", metavar="[STEP]...", nargs=-1)
@store_option
@backend_options
@stale_option
@json_option
def run(pipeline: str, patterns: tuple[str, ...], **options: Any) -> None:
    """Build what is missing, or only what the given steps need."""
    steps = load(pipeline, options["store"])
    _run(select(steps, patterns, options["store"]) or steps, [], owner_of(pipeline), **options)


@main.command()
@pipeline_argument
@click.argument("patterns", metavar="STEP...", nargs=-1, required=True)
@store_option
@backend_options
@stale_option
@json_option
def rebuild(pipeline: str, patterns: tuple[str, ...], **options: Any) -> None:
    """Delete what steps wrote, and build them again."""
    _run([], select(load(pipeline, options["store"]), patterns, options["store"]), owner_of(pipeline), **options)


@main.command()
@store_option
def cancel(store: str | None) -> None:
    """Cancel your Slurm jobs for the store. Steps that can save do so first."""
    keys = Slurm.cancel(store)
    _print([*(f"cancelled {key}" for key in keys), f"{len(keys)} cancelled"])


@main.command()
@pipeline_argument
@click.argument("patterns", metavar="STEP...", nargs=-1, required=True)
@store_option
def accept(pipeline: str, patterns: tuple[str, ...], store: str | None) -> None:
    """Keep stale steps as they are, and note that in their records."""
    accepted = StepRunner(store).accept(select(load(pipeline, store), patterns, store))
    _print([*(f"accepted {entry}" for entry in accepted), f"{len(accepted)} accepted"])


@main.command()
@pipeline_argument
@click.argument("patterns", metavar="STEP...", nargs=-1, required=True)
@store_option
@json_option
def show(pipeline: str, patterns: tuple[str, ...], store: str | None, as_json: bool) -> None:
    """Print the records of steps, with their lineage."""
    runner = StepRunner(store)
    books = runner._store
    steps = select(load(pipeline, store), patterns, store)
    records = [record for step in steps if (record := books.read(runner.key(step)))]
    if not records:
        raise StepError(f"{', '.join(map(str, steps[:5]))}: not built in {books.prefix}.")
    if as_json:
        ancestors = ({key: r and r.to_json() for _, key, _, r, _ in views.lineage(each, books)} for each in records)
        click.echo(json.dumps([r.to_json() | {"lineage": found} for r, found in zip(records, ancestors, strict=True)]))
    else:
        click.echo("\n\n".join("\n".join(views.record_lines(record, books)) for record in records))


@main.command()
@pipeline_argument
@click.argument("patterns", metavar="[STEP]...", nargs=-1)
@store_option
def verify(pipeline: str, patterns: tuple[str, ...], store: str | None) -> None:
    """Read every file again and compare it with its record."""
    steps = load(pipeline, store)
    graph = StepRunner(store)._graph(select(steps, patterns, store) or steps)
    counts: Counter[str] = Counter()
    for node in dict.fromkeys(graph.targets) if patterns else graph:
        node.inspect(reread=True)
        new = [f"{path_of(node.path, name)} is new" for name in node.difference.added]
        faults = [*node.found.damaged, *node.difference.damaged.values(), *new]
        if node.is_intact and not faults:
            verdict = "intact"
        else:
            is_absent = (node.record is None or node.difference.absent) and not node.found.damaged
            verdict = "absent" if is_absent else "damaged"
        counts[verdict] += 1
        _print([f"{verdict:<8}{node.key}", *(f"          {fault}" for fault in faults if verdict == "damaged")])
    click.echo(f"{counts['intact']} intact, {counts['damaged']} damaged, {counts['absent']} absent")
    if counts["damaged"]:
        raise StepError("Some files differ from their records. Rebuild those steps, or restore the files.")


@main.command("graph")
@pipeline_argument
@store_option
@click.option("--format", "style", type=click.Choice(["mermaid", "dot"]), default="mermaid", show_default=True)
def draw(pipeline: str, store: str | None, style: str) -> None:
    """Draw the steps, coloured by state."""
    graph = StepRunner(store)._planned(load(pipeline, store))
    _print(views.drawing(graph, style))


@main.command()
@click.argument("pipelines", metavar="PIPELINE...", nargs=-1, required=True)
@store_option
@click.option("--delete", "may_delete", is_flag=True, help="Delete what is listed.")
@click.option("--unclaimed", is_flag=True, help="Count what has no known owner as unused too.")
@click.option("--owner", "owners", metavar="NAME", multiple=True, help="Another owner that wants nothing else.")
def gc(
    pipelines: tuple[str, ...], store: str | None, may_delete: bool, unclaimed: bool, owners: tuple[str, ...]
) -> None:
    """List the artifacts that these pipelines once used, and that nobody uses now."""
    keep = [step for pipeline in pipelines for step in load(pipeline, store)]
    runner = StepRunner(store, owner=owner_of(pipelines[0]))
    if not runner._store.files.children(runner.prefix):
        click.echo(f"Warning: there is no store at {runner.prefix}. Name one with --store.", err=True)
    found = runner.garbage(keep, may_delete, owners=[*map(owner_of, pipelines), *owners], unclaimed=unclaimed)
    for each in found:
        left = f"  (left, as {each.left_because})" if each.left_because else ""
        click.echo(f"{views.size(each.size):>10}  {each.key}{left}")
    sizes = [each.size for each in found if not each.left_because]
    count, total = len(sizes), sum(sizes)
    artifacts = f"{count} {'artifact' if count == 1 else 'artifacts'} ({views.size(total)})"
    advice = " Nothing was deleted: add --delete for that." if count else ""
    click.echo(f"{artifacts} deleted." if may_delete else f"{artifacts} unused.{advice}")
