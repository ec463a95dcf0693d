"""Which files count: those that a selection names, less the volatile ones."""

import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from marin_steps._files import Files, Listed, is_local

EVERYTHING = "**"
_COMPRESSIONS = {".br", ".bz2", ".gz", ".lz4", ".lzma", ".xz", ".zip", ".zst", ".zstd"}
_CLUTTER = (".DS_Store", "*/.DS_Store", "__pycache__", "*/__pycache__")


@dataclass(frozen=True)
class Selection:
    """`globs` are read as a shell would read them, and one that matches a folder covers all that is in it."""

    globs: tuple[str, ...] = (EVERYTHING,)
    beside: tuple[str, ...] = ()  # Names of files next to the root, if that is a file.
    volatile: tuple[str, ...] = ()

    @property
    def patterns(self) -> tuple[str, ...]:
        return *self.globs, *(f"../{name}" for name in self.beside)

    def without(self, volatile: Sequence[str]) -> "Selection":
        return Selection(self.globs, self.beside, (*self.volatile, *volatile))

    def __contains__(self, name: str) -> bool:
        return is_selected(name, self.patterns) and not is_volatile(name, self.volatile)

    def list(self, files: Files, root: str) -> dict[str, Listed] | None:
        """The files that count, in order, or None if nothing is there. Only the folders that can match are listed."""
        is_whole = self.globs == (EVERYTHING,) or (is_local(root) and os.path.isfile(root))
        if is_whole:
            found = files.tree(root)
        else:
            found = _trees(files, root, {start for glob in self.globs for start in _starts(files, root, glob)})
        if found is None:
            return None
        if "." in found:
            found |= _trees(files, root, [f"../{name}" for name in self.beside])
        selected = {name: found[name] for name in sorted(found) if name in self}
        return selected if selected or is_whole else None


def path_of(root: str, name: str) -> str:
    """Where the file is that a manifest calls `name`."""
    while name.startswith("../") and not (is_local(root) and os.path.isdir(root)):
        root, name = posixpath.dirname(root), name.removeprefix("../")
    return root if name in ("", ".") else f"{root}/{name}"


def format_suffixes(location: str) -> str:
    """The end of a file's name that says how to read it, such as ".jsonl.gz"."""
    path = location if is_local(location) else re.sub(r"^(https?://[^?#]*).*", r"\1", location)
    stem, last = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] + last if last in _COMPRESSIONS else last


def is_selected(name: str, globs: Sequence[str]) -> bool:
    if name == "." or (EVERYTHING in globs and not name.startswith("../")):
        return True
    return any(_fits(name.split("/"), glob.split("/")) for glob in globs)


def is_volatile(name: str, patterns: tuple[str, ...]) -> bool:
    """Here * matches slashes too."""
    return _volatile_names(patterns).match(name) is not None


@functools.cache
def _volatile_names(patterns: tuple[str, ...]) -> re.Pattern[str]:
    plain = {each for given in (*patterns, *_CLUTTER) for each in (given, given.removeprefix("**/").removeprefix("./"))}
    return re.compile("|".join(fnmatch.translate(each) for own in plain for each in (own, own.rstrip("/") + "/*")))


def _fits(parts: list[str], globs: list[str]) -> bool:
    if parts[:1] == [".."]:
        return globs[:1] == [".."] and _fits(parts[1:], globs[1:])
    if not globs:
        return True
    if globs[0] == EVERYTHING:
        return any(_fits(parts[skipped:], globs[1:]) for skipped in range(len(parts)))
    is_match = bool(parts) and (parts[0] == globs[0] or fnmatch.fnmatchcase(parts[0], globs[0]))
    return is_match and _fits(parts[1:], globs[1:])


def _starts(files: Files, root: str, glob: str) -> list[str]:
    """Where the glob's matches lie. On a disk, wildcards are followed. In a bucket, one long listing costs less."""
    starts = [""]
    for part in glob.split("/"):
        if not set(part) & set("*?["):
            starts = [posixpath.join(start, part) for start in starts]
        elif part == EVERYTHING or not is_local(root):
            break
        else:
            children = {start: files.children(path_of(root, start)) for start in starts}
            starts = [
                posixpath.join(start, name)
                for start, names in children.items()
                for name in {part, *fnmatch.filter(names, part)}
            ]
    return starts


def _trees(files: Files, root: str, starts: Iterable[str]) -> dict[str, Listed]:
    return {
        (start if name == "." else f"{start}/{name}") if start else name: entry
        for start in starts
        for name, entry in (files.tree(path_of(root, start)) or {}).items()
    }
