"""The note by which a runner takes over a job that an earlier runner left behind."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from marin_steps._code.changes import code_changes
from marin_steps._planning.node import Node
from marin_steps._store.formats import pack, unpack


@dataclass(frozen=True)
class Ticket:
    token: str  # Of the lease under which the job began.
    inputs: dict[str, str]
    code: dict[str, str]  # What the output is credited to.
    began: float

    @classmethod
    def find(cls, node: Node, allow_other_code: bool) -> Self | None:
        """Only of a job whose output would serve."""
        content = unpack("ticket", node.store.files.read(_path(node)), _path(node))
        if content is None or node.record is not None:
            return None
        ticket = cls(**{each.name: content[each.name] for each in dataclasses.fields(cls)})
        is_usable_code = allow_other_code or not code_changes(ticket.code, node.code)
        return ticket if is_usable_code and ticket.inputs == node.input_digests() else None

    def write(self, node: Node) -> None:
        node.store.files.write(_path(node), pack("ticket", vars(self)))

    @staticmethod
    def remove(node: Node) -> None:
        node.store.files.remove(_path(node))


def _path(node: Node) -> str:
    return node.store.sidecar(node.key, "ticket.json")
