"""What later releases must keep: the command's flags, the ladder file's keys, and what a store holds."""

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
    for name in runs.__all__:
        if inspect.isfunction(value := getattr(runs, name)) or (
            inspect.isclass(value) and not issubclass(value, Table)
        ):
            yield f"runs.{name}: {' '.join(inspect.signature(value).parameters)}"
    yield f"reference_scaling_suite: {' '.join(reference_scaling_suite.__all__)}"
    yield f"build: {' '.join(inspect.signature(reference_scaling_suite.build).parameters)}"
    yield f"SEQ_LEN = {completed_adamh.SEQ_LEN}"


def test_flags_keys_and_names():
    assert list(interface()) == (TESTS / "interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
