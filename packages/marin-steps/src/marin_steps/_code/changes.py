"""How today's code differs from the code that a step was built with."""

from collections.abc import Mapping
from dataclasses import dataclass

from marin_steps._code.reach import Code
from marin_steps._errors import first_few

_PARTS_NAMED = 6


@dataclass(frozen=True)
class CodeChanges:
    reasons: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.reasons)


def code_changes(old: Mapping[str, str], code: Code, accepted_packages: list[str] | None = None) -> CodeChanges:
    """After a migration has accepted some packages, only the parts outside them that both sides have are compared."""
    new = code.parts
    if old == new:
        return CodeChanges()
    edited = sorted(part for part in old.keys() & new.keys() if old[part] != new[part])
    added, dropped = sorted(new.keys() - old.keys()), sorted(old.keys() - new.keys())
    if accepted_packages is not None:
        edited = [part for part in edited if code.module_of(part).partition(".")[0] not in accepted_packages]
        added, dropped = [], []
    modules = sorted(set(map(code.module_of, edited + added + dropped)))
    reasons = [
        *(f"code changed: {part}" for part in edited),
        *(f"code now uses {part}" for part in added),
        *(f"code no longer uses {part}" for part in dropped),
    ]
    if len(reasons) > _PARTS_NAMED:
        reasons = [f"much code changed in {', '.join(first_few(modules))}"]
    return CodeChanges(tuple(reasons), tuple(modules))
