"""Brings the store of an earlier release forward. Only `delphi migrate` imports it. See docs/formats.md."""

from experiments.migrate.store import migrate_store

__all__ = ["migrate_store"]
