"""Options that several commands have."""

from pathlib import Path

import click

ladder_file = click.argument("file", metavar="[LADDER.toml]", required=False, type=click.Path(path_type=Path))
store = click.option("--store", help="A folder or URL. By default the file's, else $MARIN_PREFIX, else ./marin-store.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
stale = click.option(
    "--stale",
    type=click.Choice(["error", "rebuild", "accept", "warn"]),
    default="error",
    show_default=True,
    help="What to do if the code or the inputs of a finished step have changed. `error` stops, `rebuild` builds it "
    "again, `accept` keeps it from now on, and `warn` keeps it this once.",
)


def is_ladder_file(model: str, run: str | None = None) -> bool:
    """Whether an argument that names a model is a ladder file, which `--run` needs."""
    is_file = model.lower().endswith(".toml")
    if run and not is_file:
        raise click.UsageError(f"--run chooses among the runs of a ladder file, and {model} is not one.")
    return is_file
