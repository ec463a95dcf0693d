import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import marin_steps
import pytest
from marin_steps import ArtifactStep, StepError, StepRunner, step
from toys import finish, save, start_python

PROJECT = {
    "pipe.py": '''
        """A pipeline."""
        import functools
        import os.path
        from dataclasses import dataclass
        from math import sin as wave

        import tools.maths
        from marin_steps import ArtifactStep, step
        from tools import exported
        from tools.starred import *

        SCALE = 2
        UNUSED = 5
        shadowed = 7
        DEFAULT = 11
        TABLE = {}
        TABLE["a"] = 13
        try:
            GUARDED = 17
        except ImportError:
            GUARDED = None

        @dataclass(frozen=True)
        class Config:
            width: int = 19

            def area(self):
                return self.width * 23

        def logged(function):
            @functools.wraps(function)
            def wrapper(*args):
                return function(*args) + 29
            return wrapper

        @functools.singledispatch
        def show(value):
            return 0

        @show.register(int)
        def show_int(value):
            return 31

        def helper(x: int, default=DEFAULT) -> int:
            """Scales."""
            shadowed = 1  # a comment
            label = f"{x:>{SCALE}} and {x!r:10}" "more"
            return x * SCALE + shadowed + default + len(label) + wave(0)

        def unrelated():
            return 37

        @logged
        def run(config):
            if config.width < 0:
                from lazy.heavy import train
                import lazy
                train(lazy.late())
            parts = [helper(1), TABLE["a"], GUARDED, show(1), tools.maths.used(), exported(), from_star()]
            return sum(parts) + config.area()

        def build():
            first, second = lambda config: 41, lambda config: 43
            offset = 47
            fit = ArtifactStep("fit", "1", first, lambda ctx: None)
            return [
                ArtifactStep("main", "1", run, lambda ctx: Config(1)),
                fit,
                ArtifactStep("closure", "1", lambda config: offset, lambda ctx: None),
                ArtifactStep("partial", "1", functools.partial(max, 53), lambda ctx: 1),
                ArtifactStep("late", "1", abs, lambda ctx: [ctx.resolved(fit), 0 if ctx.is_fingerprint else 59][1]),
                step(tools.maths.short)(1),
            ]

        if __name__ == "__main__":
            from marin_steps import StepRunner
            print(len(StepRunner("store", on_stale="error").run(build()).built))
    ''',
    "tools/__init__.py": "from .inner import exported\nfrom . import maths",
    "tools/inner.py": "from .maths import deep\ndef exported():\n    return deep()",
    "tools/starred.py": "def from_star():\n    return 61\ndef not_from_star():\n    return 67",
    "tools/maths.py": "def used():\n    return 71\ndef deep():\n    return 73\n"
    "def spare():\n    return 79\ndef short(x):\n    return 83",
    "lazy/__init__.py": "raise SystemExit('imported')\ndef __getattr__(name):\n    return name",
    "lazy/heavy.py": "import json\nRATE = 89\ndef train(x):\n    return json.dumps(RATE)\n"
    "def evaluate():\n    return 97",
    "lazy/extra.py": "def late():\n    return 101",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Gives a function that loads the pipeline as a new process would."""
    folder = tmp_path / "project"
    save(folder, PROJECT)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("pipe", "tools", "lazy")]:
            del sys.modules[name]
        marin_steps._code.reach._as_imported.clear()
        importlib.invalidate_caches()

    def load():
        forget()
        return importlib.import_module("pipe").build()

    load.folder = folder
    yield load
    forget()


def edit(folder, old, new):
    (path,) = [path for path in folder.rglob("*.py") if old in path.read_text()]
    path.write_text(path.read_text().replace(old, new))


def stale_after(project, old, new):
    store = project.folder / "store"
    StepRunner(store, progress=False).run(project())
    edit(project.folder, old, new)
    entries = StepRunner(store).plan(project())
    assert all(entry.state != "build" for entry in entries)
    return {entry.name: entry.reasons for entry in entries if entry.state == "stale"}


@pytest.mark.parametrize(
    ("old", "new", "name", "part"),
    [
        ("SCALE = 2", "SCALE = 3", "main", "pipe:SCALE"),
        ("x * SCALE", "x + SCALE", "main", "pipe:helper"),
        ("} and {", "} or {", "main", "pipe:helper"),
        ("sin as", "cos as", "main", "pipe:wave"),
        ("= 11", "= 0", "main", "pipe:DEFAULT"),
        ("= 13", "= 0", "main", "pipe:TABLE"),
        ("= 17", "= 0", "main", "pipe:GUARDED"),
        ("* 23", "* 0", "main", "pipe:Config"),
        ("+ 29", "+ 0", "main", "pipe:logged"),
        ("return 31", "return 0", "main", "pipe:show"),
        ("return 61", "return 0", "main", "tools.starred:from_star"),
        ("return 71", "return 0", "main", "tools.maths:used"),
        ("return 73", "return 0", "main", "tools.maths:deep"),
        ("RATE = 89", "RATE = 0", "main", "lazy.heavy:RATE"),
        ("return 101", "return 0", "main", "lazy.extra:late"),
        (": 41", ": 0", "fit", "run"),
        ("= 47", "= 0", "closure", "run.offset"),
        ("max, 53", "max, 0", "partial", "run"),
        ("else 59", "else 0", "late", "build_config"),
        ("return 83", "return 0", "short", "tools.maths:short"),
    ],
)
def test_an_edit_to_what_a_step_uses_marks_that_step_stale(project, old, new, name, part):
    stale = stale_after(project, old, new)
    assert list(stale) == [name]
    assert f"code changed: {part}" in stale[name]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another\n\n    # and more"),
        ('"""Scales."""', '"""Scales\n    it."""'),
        ('"""A pipeline."""', "import json\n\n\ndef new(): ..."),
        ("x: int", "x: float"),
        ('TABLE["a"] = 13', "TABLE[\n    'a'\n] = (0xD)"),
        ("UNUSED = 5", "UNUSED = 0"),
        ("shadowed = 7", "shadowed = 0"),
        ("return 37", "return 0"),
        (": 43", ": 0"),
        ("return 67", "return 0"),
        ("return 79", "return 0"),
        ("return 97", "return 0"),
    ],
)
def test_other_edits_do_not(project, old, new):
    assert stale_after(project, old, new) == {}


def test_a_stale_step_is_served_loudly_until_it_is_rebuilt_or_accepted(project, capsys):
    stale_after(project, "SCALE = 2", "SCALE = 3")
    steps, store = project(), project.folder / "store"
    runner = StepRunner(store, on_stale="warn", progress=False)
    old = runner.result(steps[0])
    assert not runner.run(steps).built
    assert "main@1: code changed: pipe:SCALE\nPass --stale rebuild" in capsys.readouterr().err
    with pytest.raises(StepError, match="code changed: pipe:SCALE"):
        StepRunner(store, on_stale="error").run(steps)
    runner.accept(steps)
    assert not StepRunner(store, on_stale="error").run(steps).built
    assert runner.result(steps[0]) == old
    runner.run(steps, rebuild=steps[:1])
    assert runner.result(steps[0]) != old


def test_a_script_and_its_import_in_another_checkout_have_one_digest(project, tmp_path):
    other = shutil.copytree(project.folder, tmp_path / "checkout")
    assert finish(start_python(other, "pipe.py")) == "6"
    assert {entry.state for entry in StepRunner(other / "store").plan(project())} == {"cached"}


KINDS = """
    import abc, dataclasses, enum, functools, re, threading, typing

    T, Alias, LOCK, PATTERN = typing.TypeVar("T"), int | list[str], threading.Lock(), re.compile("a")
    class Colour(enum.Enum): RED = 1
    class Level(enum.IntFlag): LOW = 1
    class Pair(typing.NamedTuple): first: int = 1
    class Row(typing.TypedDict): first: int
    class Reader(typing.Protocol[T]):
        def read(self): ...
    class Base(abc.ABC):
        @functools.cached_property
        def size(self): return 1
    @dataclasses.dataclass(slots=True, order=True, frozen=True)
    class Slim: first: int = 1
    class Fault(ValueError): pass
    TABLE = {Colour.RED: Pair(), Level.LOW: Slim(), "fault": Fault, "path": functools.partial(open, mode="rb")}
"""


def other_pythons():
    found = [shutil.which(f"python3.{minor}") for minor in (11, 12, 13, 14) if minor != sys.version_info.minor]
    found += map(str, Path.home().glob(".pyenv/versions/3.1[1-9]*/bin/python"))
    ask = "import sys; print(sys.version_info.minor)"
    minors = {subprocess.run([p, "-c", ask], capture_output=True, text=True).stdout.strip(): p for p in found if p}
    return [python for minor, python in minors.items() if minor not in ("", str(sys.version_info.minor))]


@pytest.mark.full
def test_other_pythons_give_the_same_digest(project, tmp_path):
    if not (pythons := other_pythons()):
        pytest.skip("no other Python of 3.11 or later is installed")
    # A step that reaches all of a real package, this one, covers far more syntax than the toy project.
    shutil.copytree(Path(marin_steps.__file__).parent, tmp_path / "lib" / "marin_steps")
    shutil.copytree(Path(marin_steps.__file__).parent, project.folder / "specimen")
    edit(project.folder, "import lazy\n", "import lazy, specimen\n        print(specimen, kinds)\n")
    edit(project.folder, "import tools.maths\n", "import kinds, tools.maths\n")
    save(project.folder, {"kinds.py": KINDS})
    path = str(tmp_path / "lib")
    assert finish(start_python(project.folder, "pipe.py", PYTHONPATH=path)) == "6"
    for python in pythons:
        assert finish(start_python(project.folder, "pipe.py", python=python, PYTHONPATH=path)) == "0"


def test_an_edit_after_the_import_is_not_credited_to_the_old_code(project):
    steps, store = project(), project.folder / "store"
    edit(project.folder, "x * SCALE", "x + SCALE")
    with pytest.raises(StepError, match=r"pipe\.py was edited after it was imported"):
        StepRunner(store).run(steps)


def test_nor_is_an_edit_of_a_method(project):
    steps = project()
    edit(project.folder, "def area(self):", "def area(self):\n        print()")
    with pytest.raises(StepError, match=r"pipe\.py was edited after it was imported"):
        StepRunner(project.folder / "store").run(steps)


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_constant_counts_by_the_value_in_memory(project, is_patched):
    steps, store = project(), project.folder / "store"
    if is_patched:
        sys.modules["pipe"].SCALE = 3
    else:
        edit(project.folder, "SCALE = 2", "SCALE = 3")
    StepRunner(store).run(steps)
    assert StepRunner(store).plan(project())[0].reasons == ("code changed: pipe:SCALE",)


def test_an_edit_between_rounds_is_named_and_shows_as_stale_next_time(project, capsys):
    steps, store = project(), project.folder / "store"
    StepRunner(store).run(steps[1:])
    edit(project.folder, "SCALE = 2", "SCALE = 3")
    StepRunner(store).run(steps)
    assert "pipe.py was edited while steps that use it ran" in capsys.readouterr().err
    assert StepRunner(store).plan(project())[0].reasons == ("code changed: pipe:SCALE",)


def test_one_runner_sees_a_reloaded_helper_and_an_edit_to_what_it_has_not_imported(project):
    steps, runner = project(), StepRunner(project.folder / "store")
    runner.run(steps)
    edit(project.folder, "RATE = 89", "RATE = 90")
    edit(project.folder, "return 71", "return 72")
    importlib.reload(sys.modules["tools.maths"])
    assert runner.plan(steps)[0].reasons == ("code changed: lazy.heavy:RATE", "code changed: tools.maths:used")


def test_a_reloaded_module_is_read_again(project):
    store = project.folder / "store"
    runner = StepRunner(store)
    runner.run(project())
    edit(project.folder, "SCALE = 2", "SCALE = 3")
    assert runner.plan(importlib.reload(sys.modules["pipe"]).build())[0].state == "stale"


@pytest.mark.parametrize(("is_direct", "state"), [(False, "cached"), (True, "stale")])
def test_a_package_from_an_index_counts_by_version_and_any_other_by_source(tmp_path, monkeypatch, is_direct, state):
    site, name = tmp_path / "site-packages", f"gadget{is_direct:d}"
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": "def f():\n    return 1",
        f"{info}/METADATA": f"Name: {name}\nVersion: 1.0",
        f"{info}/RECORD": f"{name}.py,,",
    }
    save(site, files | ({f"{info}/direct_url.json": "{}"} if is_direct else {}))
    monkeypatch.syspath_prepend(site)

    def run(config):
        if config:
            import gadget0
            import gadget1

            return gadget0.f(), gadget1.f()
        return None

    user = ArtifactStep("user", "1", run, lambda ctx: None)
    StepRunner(tmp_path / "store").run([user])
    save(site, {f"{name}.py": "def f():\n    return 2", f"{info}/METADATA": f"Name: {name}\nVersion: 2.0"})
    marin_steps._code.modules.library_version.cache_clear()
    (entry,) = StepRunner(tmp_path / "store").plan([user])
    assert entry.state == state
    assert is_direct or entry.reasons == ("note: built with gadget0 1.0, and 2.0 is installed",)


def test_a_function_without_a_file_is_known_by_its_bytecode_and_globals(runner):
    def typed_at_a_prompt(rate, body):
        namespace = {"__name__": "__main__"}
        exec(f"RATE = {rate}\ndef helper(): return {body}\ndef run(): return helper()", namespace)
        return step(namespace["run"])()

    runner.run([typed_at_a_prompt(1, "RATE")])
    variants = [(1, "RATE  # the same"), (2, "RATE"), (1, "-RATE")]
    assert [runner.plan([typed_at_a_prompt(*each)])[0].state for each in variants] == ["cached", "stale", "stale"]


def test_what_a_function_mutates_is_state_and_what_an_object_holds_is_code(runner):
    calls = []

    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, config):
            calls.append(config)
            return self.factor

    runner.run([ArtifactStep("s", "1", Scaler(2), lambda ctx: 1)])
    states = [runner.plan([ArtifactStep("s", "1", Scaler(factor), lambda ctx: 1)])[0].state for factor in (2, 3)]
    assert (calls, states) == ([1], ["cached", "stale"])


def test_importing_the_package_loads_nothing_heavy(tmp_path):
    code = (
        "import sys, marin_steps; print([m for m in ('fsspec', 'ray', 'rich', 'click', 'numpy') if m in sys.modules])"
    )
    assert finish(start_python(tmp_path, "-c", code)) == "[]"
    assert os.listdir(tmp_path) == []
