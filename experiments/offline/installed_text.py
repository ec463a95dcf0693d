"""The docstrings and the code of an installed package, as two corpora."""

import ast
import importlib.metadata
import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from marin_steps import ArtifactStep

from experiments.files import open_file

PACKAGES = ("numpy", "scipy", "jax")
# Shorter docstrings are labels, not prose.
MIN_DOCSTRING_LENGTH = 80

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class InstalledText:
    package: str
    folder: str


def installed_text_step(package: str) -> ArtifactStep[None]:
    """A step that writes `docs.jsonl` and `code.jsonl`. Its version is the package's."""
    return ArtifactStep(
        name=f"text/{package}",
        version=importlib.metadata.version(package),
        run=write_installed_text,
        build_config=lambda ctx: InstalledText(package, ctx.output_path),
    )


def write_installed_text(config: InstalledText) -> None:
    with (
        open_file(f"{config.folder}/docs.jsonl", "wt") as docs,
        open_file(f"{config.folder}/code.jsonl", "wt") as code,
    ):
        for module, source in _modules(config.package):
            tree = ast.parse(source)
            docstrings = list(_docstrings(tree, module))
            for name, node in docstrings:
                text = inspect.cleandoc(str(node.value))
                if len(text) >= MIN_DOCSTRING_LENGTH:
                    print(json.dumps({"name": name, "text": text}), file=docs)
            for text in _definitions(source, tree, without=[node for _, node in docstrings]):
                print(json.dumps({"name": module, "text": text}), file=code)


def _modules(package: str) -> Iterator[tuple[str, str]]:
    """The dotted name and the source of each module that is not a test. Nothing is imported."""
    root = Path(str(importlib.metadata.distribution(package).locate_file(package)))
    for parts in sorted(path.relative_to(root).parts for path in root.rglob("*.py")):
        # `__config__.py` describes the machine that built the wheel, so it differs between installs of one version.
        if "tests" not in parts and parts[-1] != "__config__.py":
            name = ".".join((package, *parts)).removesuffix(".py").removesuffix(".__init__")
            yield name, root.joinpath(*parts).read_text(encoding="utf-8-sig")


def _docstrings(scope: ast.Module | Definition, name: str) -> Iterator[tuple[str, ast.Constant]]:
    match scope.body:
        case [ast.Expr(value=ast.Constant(value=str()) as docstring), *_]:
            yield name, docstring
    for child in scope.body:
        if isinstance(child, Definition):
            yield from _docstrings(child, f"{name}.{child.name}")


def _definitions(source: str, tree: ast.Module, without: list[ast.Constant]) -> Iterator[str]:
    """The source, cut after each top-level definition, less the lines of the docstrings in `without`."""
    lines = [f"{line}\n" for line in source.split("\n")]
    for docstring in without:
        for index in range(docstring.lineno - 1, docstring.end_lineno or 0):
            lines[index] = ""
    ends = [node.end_lineno for node in tree.body if isinstance(node, Definition)]
    for start, stop in zip([0, *ends], [*ends, len(lines)], strict=True):
        if text := "".join(lines[start:stop]).strip():
            yield text
