"""What later releases must keep: the flags, the ladder file's keys and the names that the manual shows."""

import inspect
from pathlib import Path

from experiments import runs
from experiments.cli import main
from experiments.references import completed_adamh, reference_scaling_suite
from experiments.tables import Table

TESTS = Path(__file__).parent


def interface():
    for name, command in main.commands.items():
        yield f"delphi {name} {' '.join(flag for parameter in command.params for flag in parameter.opts)}"
    for table in sorted(Table.__subclasses__(), key=lambda table: table.__name__):
        yield f"{table.__name__}: {' '.join(table.model_fields)}"
    yield f"runs: {' '.join(runs.__all__)}"
    for name in "Corpus", "Mixture", "Run", "Numerics", "Scoring", "Lab":  # The manual gives their arguments.
        yield f"runs.{name}: {' '.join(inspect.signature(getattr(runs, name)).parameters)}"
    yield f"reference_scaling_suite: {' '.join(reference_scaling_suite.__all__)}"
    yield f"build: {' '.join(inspect.signature(reference_scaling_suite.build).parameters)}"
    yield f"SEQ_LEN = {completed_adamh.SEQ_LEN}"


def test_flags_keys_and_names():
    assert list(interface()) == (TESTS / "interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
