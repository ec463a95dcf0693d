"""The code digest: a hash of each definition that a step, a class or a function can reach."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from marin_steps._canonical import sha256
from marin_steps._code.live import LiveWalk, home_of, module_label
from marin_steps._code.reach import OWN_PACKAGE, Code, Sources
from marin_steps._code.values import Values
from marin_steps._identity.step import ArtifactStep


class Roots(NamedTuple):
    """Where the search for a step's code starts."""

    run: Callable[..., Any]
    classes: tuple[type, ...]
    build_config: Callable[..., Any] | None

    @staticmethod
    def of(step: ArtifactStep[Any]) -> "Roots":
        # What a user's build_config does with a result in its second phase does not show in the fingerprint.
        is_own = str(getattr(step.build_config, "__module__", "")).startswith(f"{OWN_PACKAGE}.")
        counts = step._request.reads_results and not is_own
        return Roots(step.run, step._request.classes, step.build_config if counts else None)

    @property
    def identity(self) -> object:
        return id(self.run), self.classes, id(self.build_config)


def code_of(roots: Roots, values: Values) -> Code:
    walk = LiveWalk(values.sources, home_of(roots.run))
    walk.code.home = module_label(roots.run)
    walk.add("run", roots.run)
    for kind in roots.classes:
        walk.follow(kind)
    # The values that build_config reads are in the config.
    walk.code.update(values.code_from(tuple(walk.roots), home_of(roots.run)))
    if roots.build_config is not None:
        walk.follow(roots.build_config, captures=False)
    return walk.code


def code_identity(definition: Callable[..., Any], leave_out: Sequence[str] = ()) -> str:
    """A hash of a class or function and all the code that it uses, outside libraries and the packages in `leave_out`.

    Comments, layout, the file's name and folder, and the version of Python do not count. Put it in a config to give
    each edit of the code a result of its own.
    """
    walk = LiveWalk(Sources([leave_out] if isinstance(leave_out, str) else leave_out), home_of(definition))
    name = str(walk.encode(definition, "definition")).rpartition(":")[2]
    return sha256([name, sorted([part.rpartition(":")[2], digest] for part, digest in walk.code.parts.items())])[:16]
