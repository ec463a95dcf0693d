"""What a runner says of the steps that it serves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from marin_steps._errors import first_few
from marin_steps._planning.node import Node
from marin_steps._planning.staleness import reordered
from marin_steps._summary import Entry

STALE_REMEDY = "Pass --stale rebuild to build them again, or --stale accept to keep them if the change is harmless."


def by_cause(heading: str, entries: Iterable[Entry]) -> str:
    """One line for each cause, with the steps that it touches."""
    steps: defaultdict[str, list[str]] = defaultdict(list)
    for entry in entries:
        for reason in entry.reasons:
            steps[reason].append(f"{entry.name}@{entry.version}")
    lines = [f"{', '.join(first_few(names, 3))}: {reason}" for reason, names in steps.items()]
    return "\n  ".join([heading, *first_few(lines, 20)])


def notes(node: Node) -> list[str]:
    """What is amiss with a step that is served all the same."""
    damage = node.found.damaged + (node.faults(node.difference) if not node.is_adopted else [])
    return [f"note: {note}" for note in [*damage, *reordered(node)]]


def warnings_about(nodes: list[Node]) -> Iterator[str]:
    served = [node for node in nodes if not node.must_build]
    for node in served:
        if node.found.damaged and node.record:
            yield f"Warning: {' and '.join(node.found.damaged)}. Nothing is lost, and it is written again."
        if node.is_adopted and node.difference.unreachable:
            why = node.difference.unreachable.partition("\n")[0]
            yield f"Warning: {node.path} cannot be reached ({why}), so it was not checked. No step needs it now."
        elif node.is_adopted and node.record and node.difference.absent:
            yield f"Warning: {node.step} is not at {node.path}, so it was not checked. No step needs it now."
        # Files are deleted on purpose, to make room, but none is edited or cut short on purpose.
        harmed = [text for name, text in node.difference.damaged.items() if name not in node.difference.missing]
        if harmed and not node.is_adopted:
            yield f"Warning: {'; '.join(first_few(harmed))}. No step needs the files of {node.step} now."
    if entries := [node.entry("cached", reasons) for node in served if (reasons := reordered(node))]:
        yield by_cause("Warning: the order of a dict's keys does not count, so these steps are served:", entries) + (
            "\nWhere the order matters, use an OrderedDict. Otherwise --stale accept ends this warning."
        )
