"""Options that several commands have."""

import click

store = click.option("--store", help="A folder or URL. By default the file's, else $MARIN_PREFIX, else ./marin-store.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
stale = click.option(
    "--stale",
    type=click.Choice(["warn", "error", "rebuild", "accept"]),
    default="warn",
    show_default=True,
    help="What to do with a finished step whose code or inputs have changed since.",
)
