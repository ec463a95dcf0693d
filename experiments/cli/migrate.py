"""`delphi migrate`."""

import os

import click


@click.command(short_help="Upgrade the store of an earlier release.")
@click.argument("store")
@click.option("--rescore", is_flag=True, help="Check all scores for leaked text, even if that means training again.")
def migrate(store: str, rescore: bool) -> None:
    """Upgrade STORE from an earlier release. It trains nothing, moves no checkpoint, and can be run again."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    from experiments.migrate import migrate_store

    click.echo("\n".join(migrate_store(store, rescore)))
