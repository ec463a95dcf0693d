"""Harm any one file of a finished store, or edit any one input, and the next run is right or clearly refuses."""

import contextlib
import io
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from drill import random_graph, served
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_steps import StepError, StepRunner

NOTES = b"The user's own notes."


def flip(content, at):
    return content[:at] + bytes([sum(content[at : at + 1]) ^ 1]) + content[at + 1 :]


def flip_digit(content, at):
    return flip(content, next((index for index in range(at, len(content)) if content[index : index + 1].isdigit()), at))


EDITS = {"flip": flip, "digit": flip_digit, "append": lambda content, at: content + b"x"}
HARMS = EDITS | {
    "cut": lambda content, at: content[:at],
    "version": lambda content, at: flip_digit(content, 0),
    "zero": lambda content, at: bytes(len(content)),
    "nest": lambda content, at: b"[" * 5000,
    "delete": None,
}
places = st.integers(0, 9999)


def harm(file, how, place):
    content = file.read_bytes()
    if HARMS[how]:
        file.write_bytes(HARMS[how](content, place * 7919 % max(1, len(content))))
    else:
        file.unlink()


@contextlib.contextmanager
def finished_store(seed):
    """With a file of the user's in each step's folder."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, DRILL_NOTES=scratch, DRILL_WRITE=""):
        outside, store = Path(scratch, "outside"), Path(scratch, "store")
        outside.mkdir()
        (outside / "data").write_text(f"text {seed}")
        steps = random_graph(random.Random(seed), outside)
        run(steps, store)
        expected = served(steps, store)
        for step in steps:
            Path(step.path(store), "notes").write_bytes(NOTES)
        run(steps, store, "accept")
        yield steps, store, outside / "data", expected


def run(steps, store, on_stale="error"):
    """The names of the steps that were built, or None if it refused; and all that it said."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            summary = StepRunner(store, on_stale=on_stale, progress=False, owner="drill").run(steps)
        except StepError as error:
            return None, str(error)
    return {entry.name for entry in summary.built}, "\n".join([said.getvalue(), *map(str, summary.built)])


def without_notes(steps, store):
    found = served(steps, store)
    assert all(files.pop("notes") == NOTES for files, _ in found.values())
    return found


@pytest.mark.parametrize("kind", ["data", "*.record.json", "*.record.spare", "*.claim.json", "*.l[eo]*"])
@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from(list(HARMS)), places)
def test_harm_to_a_stored_file_is_named_and_costs_at_most_its_step(kind, seed, how, place):
    with finished_store(seed) as (steps, store, _, expected):
        file = random.Random(place).choice(sorted(store.rglob(kind)))
        harm(file, how, place)
        content = file.read_bytes() if file.exists() else None
        built, said = run(steps, store)
        if built is None:  # Its format version now reads as a later one.
            assert f"{file} is a " in said and "delete it" in said
            file.unlink()
            built, _ = run(steps, store)
        elif kind == "data" or (
            content is not None and not file.match("*.l[eo]*")
        ):  # A log or a free lease holds nothing.
            assert str(file) in said
        owner = file.relative_to(store).parts[0]
        assert built <= ({owner} if kind == "data" or owner == "raw" else set())
        assert without_notes(steps, store) == expected
        if kind == "data" and content:
            assert content in {path.read_bytes() for path in store.glob("*/.steps/*/data")}
        assert run(steps, store) == (set(), "")


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from(list(EDITS)), places, st.data())
def test_an_edited_input_is_refused_and_then_makes_all_stale_whatever_was_deleted_between(seed, how, place, data):
    with finished_store(seed) as (steps, store, source, _):
        for step in data.draw(st.sets(st.sampled_from(steps[:-1]))):
            shutil.rmtree(store / step.name)
        last, before = steps[-1:], source.stat()
        harm(source, how, place)
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
        built, said = run(last, store, "warn")
        assert built is None and str(source) in said
        (record,) = store.glob("raw/.steps/*.record.json")
        assert f"delete {record}" in said
        record.unlink()
        built, said = run(last, store)
        assert built is None and f"{last[0]}" in said and "--stale rebuild" in said
        assert last[0].name in run(last, store, "rebuild")[0]
        run(last, store.parent / "fresh")
        assert without_notes(last, store) == served(last, store.parent / "fresh")
