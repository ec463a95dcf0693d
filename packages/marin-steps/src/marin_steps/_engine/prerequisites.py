"""What a run needs and cannot build: hardware and outside data."""

from collections import defaultdict
from collections.abc import Iterator

from marin_steps._engine.backend import Backend
from marin_steps._errors import StepError, first_few
from marin_steps._planning.adoption import absence
from marin_steps._planning.graph import Graph, Node
from marin_steps._resources import Resources


def refuse_if_lacking(graph: Graph, backend: Backend) -> None:
    """Names all that is lacking in one error, so that nobody finds a cluster only to learn that the data is absent."""
    nodes = [node for node in graph if node.must_build]
    absent = [node for node in nodes if node.is_adopted and node.difference.absent]
    problems = {
        "hardware": list(_lacking_hardware([node for node in nodes if not node.is_adopted], backend)),
        "data": [f"{node.step} adopts {node.path}, which {absence(node)}" for node in absent],
    }
    if kinds := [kind for kind, found in problems.items() if found]:
        heading = f"Nothing was run, because {' and '.join(kinds)} {'are' if len(kinds) > 1 else 'is'} missing:"
        raise StepError("\n  ".join([heading, *(line for kind in kinds for line in first_few(problems[kind], 20))]))


def _lacking_hardware(nodes: list[Node], backend: Backend) -> Iterator[str]:
    wanting: defaultdict[Resources, list[str]] = defaultdict(list)
    for node in nodes:
        wanting[node.step.resources].append(str(node.step))
    try:
        for resources, names in wanting.items():
            if lack := backend._lacks(resources):
                yield f"{', '.join(first_few(names, 2))}: {resources} needed, but {lack}."
    except StepError as error:  # The cluster does not answer.
        yield str(error)
