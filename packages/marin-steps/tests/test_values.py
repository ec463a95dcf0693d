"""What a user's code computes, reads or fills in when it is imported."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from marin_steps import ArtifactStep, LocalWorkers, StaleError, StepError, StepRunner, code_identity, import_file
from marin_steps._code_parts import is_optional
from marin_steps._store.formats import pack
from toys import finish, save, start_python

HEADER = """
import argparse, collections, dataclasses, functools, json, logging, os, random, re, threading, time
from pathlib import Path

@dataclasses.dataclass(frozen=True)
class Mine:
    def __call__(self):
        return RESULT
"""
TABLE = "TABLE = {}\ndef register(f):\n    TABLE[f.__name__] = f\n    return f\n"
READ = "int((Path(__file__).parent / 'data.txt').read_text())"

# The result, the module's statements, and other files. Each <> stands for the digit that is edited.
EDITS = {
    "decorator table": ("TABLE['f']()", TABLE + "@register\ndef f(): return <>", {}),
    "its helper": ("TABLE['f']()", TABLE + "def g(): return <>\n@register\ndef f(): return g()", {}),
    "another entry": ("g() + TABLE['f']()", TABLE + "@register\ndef g(): return 0\n@register\ndef f(): return <>", {}),
    "plug-in": ("a.TABLE['f']()", "import a, b", {"a.py": TABLE, "b.py": "import a\n@a.register\ndef f(): return <>"}),
    "subclasses": (
        "Base.kinds[0]().f()",
        "class Base:\n    kinds = []\n    def __init_subclass__(cls): cls.kinds.append(cls)\n"
        "class Kind(Base):\n    def f(self): return <>",
        {},
    ),
    "single dispatch": (
        "a.show(1)",
        "import a, b",
        {
            "a.py": "import functools\n@functools.singledispatch\ndef show(x): return 0",
            "b.py": "from a import show\n@show.register(int)\ndef _(x): return <>",
        },
    ),
    "configure": ("X", "X = None\ndef configure(v):\n    global X\n    X = v\nconfigure(<>)", {}),
    "configure a dict": ("C['a']", "C = {}\ndef configure(v): C['a'] = v\nconfigure(<>)", {}),
    "class method": (
        "K.x",
        "class K:\n    x = 0\n    @classmethod\n    def put(cls, v): cls.x = v\ndef f(): K.put(<>)\nf()",
        {},
    ),
    "another module's dict": ("a.f()", "import a\na.C['a'] = <>", {"a.py": "C = {}\ndef f(): return C['a']"}),
    "imported dict": ("C['a']", "from a import C\nimport b", {"a.py": "C = {}", "b.py": "import a\na.C['a'] = <>"}),
    "patch": ("a.f()", "import a, b", {"a.py": "def f(): return 0", "b.py": "import a\na.f = lambda: <>"}),
    "setattr": ("Mine.x", "setattr(Mine, 'x', <>)", {}),
    "function attribute": ("f.x", "def f(): pass\nsetattr(f, 'x', <>)", {}),
    "globals": ("X", "X = 0\nglobals().update(X=<>)", {}),
    "computed name": ("globals()['f']()", "def f(): return <>", {}),
    "only in globals": ("X", "globals()['X'] = <>", {}),
    "only by global": ("X", "def configure():\n    global X\n    X = <>\nconfigure()", {}),
    "name under if": (
        "X",
        "if <> == 1:\n    from a import X\nelse:\n    from b import X",
        {"a.py": "X=1", "b.py": "X=2"},
    ),
    "module under if": (
        "m.X",
        "if <> == 1:\n    import a as m\nelse:\n    import b as m",
        {"a.py": "X=1", "b.py": "X=2"},
    ),
    "library under if": (
        "f(1.5)",
        "if <> == 1:\n    from math import floor as f\nelse:\n    from math import ceil as f",
        {},
    ),
    "data file": ("X", f"X = {READ}", {"data.txt": "<>"}),
    "data in a default": ("f()", f"def f(x={READ}): return x", {"data.txt": "<>"}),
    "data in a class": ("K.x", f"class K:\n    x = {READ}", {"data.txt": "<>"}),
    "data in a closure": ("f()", f"def make(x): return lambda: x\nf = make({READ})", {"data.txt": "<>"}),
    "data in a partial": ("f()", f"f = functools.partial(abs, {READ})", {"data.txt": "<>"}),
    "data in slots": ("k.x", f"class K:\n    __slots__ = 'x'\nk = K()\nk.x = {READ}", {"data.txt": "<>"}),
    "data in a pattern": ("int(P.pattern)", f"P = re.compile(str({READ}))", {"data.txt": "<>"}),
    "data that is changed": ("C.setdefault('a', 0)", f"C = dict(a={READ})", {"data.txt": "<>"}),
    "data in a library's object": ("e.indent", f"X = {READ}\ne = json.JSONEncoder(indent=X)", {"data.txt": "<>"}),
    "a library's object": ("e.indent", "e = json.JSONEncoder()\ndef put(v): e.indent = v\nput(<>)", {}),
    "a library's state": ("int(os.environ['TOY_DIGIT'])", "os.environ['TOY_DIGIT'] = '<>'", {}),
    "swapped constants": ("a.X + 0 * b.X", "import a, b", {"a.py": "X = <>", "b.py": "X = 3 - <>"}),
    "imported late": (
        "late()",
        "def late():\n    import a\n    return a.TABLE['f']()",
        {"a.py": TABLE + "@register\ndef f(): return <>"},
    ),
}

# Neither running these nor the edit may make the step stale.
HARMLESS = {
    "cache": ("f(1)", "C = {}\ndef f(x):\n    if x not in C: C[x] = x\n    return C[x]\nUNUSED = <>"),
    "cache under another name": ("f(C)", "C = []\ndef f(c):\n    c.append(1)\n    return 1"),
    "cache in a class": ("K().f()", "class K:\n    seen = {}\n    def f(self): return self.seen.setdefault(1, 1)"),
    "lazy value": ("f()", "X = None\ndef f():\n    global X\n    X = X or time.time()\n    return 1"),
    "lru_cache": ("f(1)", "@functools.cache\ndef f(x): return x"),
    "own folder": ("len(DATA.name) // 8", "HERE = Path(__file__).parent\nDATA = HERE / 'data.txt'"),
    "start time": ("int(START > 0)", "START = time.time()"),
    "lock and logger": ("int(bool(L and G))", "L = threading.Lock()\nG = logging.getLogger(__name__)"),
    "another option": ("O.rate", "O = argparse.Namespace(rate=1, verbose=" + READ + ")"),
    "a print": ("1", "print(<>)"),
    "a set": ("len(S) // 3", "S = set('abc')"),
}


def call(config):
    return config()


def load(folder, digit, result, statements, files):
    files = {"mine.py": HEADER.replace("RESULT", result) + statements, **files}
    save(folder, {name: text.replace("<>", str(digit)) for name, text in files.items()})
    mine = import_file(folder / "mine.py").Mine()
    return ArtifactStep("apply", "1", call, lambda ctx: mine)


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_of_any_kind_stops_the_run(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("TOY_DIGIT", "")
    store = tmp_path / "store"
    StepRunner(store).run([load(tmp_path / "first", 1, *EDITS[kind])])
    assert not StepRunner(store).run([load(tmp_path / "copy", 1, *EDITS[kind])]).built
    edited = load(tmp_path / "edited", 2, *EDITS[kind])
    with pytest.raises(StaleError):
        StepRunner(store).run([edited])
    StepRunner(store, on_stale="rebuild").run([edited])
    assert StepRunner(store).result(edited) == 2


@pytest.mark.parametrize("kind", HARMLESS)
def test_caches_and_places_do_not_count(runner, tmp_path, kind):
    for digit in 1, 2:
        step = load(tmp_path / str(digit), digit, *HARMLESS[kind], {"data.txt": "<>"})
        for _ in range(2):
            assert len(runner.run([step]).built) <= (digit == 1)
        runner.run([], rebuild=[step])
        assert not runner.run([step]).built


@pytest.mark.parametrize("kind", ["cache", "lazy value", "lru_cache"])
def test_nor_does_a_cache_that_the_program_fills_itself(runner, tmp_path, kind):
    runner.run([load(tmp_path / "a", 1, *HARMLESS[kind], {})])
    step = load(tmp_path / "b", 1, *HARMLESS[kind], {})
    assert step.build_config(None)() == 1
    assert not runner.run([step]).built


def test_a_global_that_the_program_changes_between_runs_counts(runner, tmp_path):
    step = load(tmp_path, 1, "C['a']", "C = {'a': 1}", {})
    runner.run([step])
    import_file(tmp_path / "mine.py").C["a"] = 2
    (entry,) = runner.plan([step])
    assert (entry.reasons, entry.changed_modules, entry.has_other_reasons) == (
        ("value changed: mine:C",),
        ("mine",),
        False,
    )


def test_a_value_from_the_environment_counts_and_processes_agree(tmp_path):
    script = """
        import os
        from marin_steps import StepRunner, step
        RATE, NAMES = float(os.environ["RATE"]), {name: {name, "x"} for name in set("abcdef")}
        scaled = step(lambda: RATE * len(NAMES), name="scaled")()
        print(len(StepRunner("store", on_stale="rebuild").run([scaled]).built))
    """
    save(tmp_path, {"script.py": script})
    runs = (start_python(tmp_path, "script.py", RATE=rate, PYTHONHASHSEED=str(seed)) for seed, rate in enumerate("223"))
    assert list(map(finish, runs)) == ["1", "0", "1"]


def test_a_value_counts_behind_a_deleted_step_too(runner, tmp_path):
    def last(digit):
        first = load(tmp_path / str(digit), digit, *EDITS["data file"])
        return ArtifactStep("last", "1", str, lambda ctx: ctx.artifact_path(first))

    runner.run([last(1)])
    shutil.rmtree(f"{runner.prefix}/apply")
    assert [runner.plan([last(digit)])[0].state for digit in (1, 2)] == ["cached", "stale"]


def test_a_record_without_values_is_not_stale_and_gains_them(runner, tmp_path):
    runner.run([step := load(tmp_path / "a", 1, *EDITS["decorator table"])])
    for path in Path(runner.prefix).glob("apply/.steps/*.record.*"):
        record = json.loads(path.read_text())
        code = {part: digest for part, digest in record["code"].items() if not is_optional(part)}
        del record["checksum"], record["accepted_packages"], record["wrote_all_files"]
        path.write_bytes(pack("record", record | {"code": code, "format_version": 2, "built_as": None}))
    assert not runner.run([step]).built
    assert runner.plan([load(tmp_path / "b", 2, *EDITS["decorator table"])])[0].reasons == ("code changed: mine:f",)


@pytest.mark.parametrize(
    ("kind", "identity"),
    [
        ("decorator table", "d85b2a601ed461e1"),
        ("module under if", "00e30481db074cec"),
        ("data file", "efedf7c8446ae1ac"),
        ("imported late", "b0ba6c0d639088ce"),
    ],
)
def test_an_identity_is_what_the_last_release_gave(tmp_path, kind, identity):
    load(tmp_path, 1, *EDITS[kind])
    assert code_identity(import_file(tmp_path / "mine.py").Mine) == identity


def test_a_program_keeps_to_the_files_that_it_imported_or_stops(tmp_path):
    def applied(mine, round):
        return ArtifactStep(f"round{round}", "1", call, lambda ctx: mine)

    source = EDITS["imported late"]
    mine = load(tmp_path, 1, *source).build_config(None)
    with LocalWorkers(1) as backend:
        runner, before = StepRunner(tmp_path / "store", backend), code_identity(type(mine))
        (tmp_path / "a.py").write_text("raise ValueError")
        (tmp_path / "mine.py").write_text("raise ValueError")
        runner.run([applied(mine, 1)])
        assert (runner.result(applied(mine, 1)), code_identity(type(mine))) == (1, before)
        with pytest.raises(StepError, match=r"a\.py was edited after this run began"):
            runner.run([applied(load(tmp_path, 2, *source).build_config(None), 2)])


def test_a_worker_never_imports_an_edit_that_the_record_would_not_credit(tmp_path, monkeypatch):
    save(tmp_path, {"edited_module.py": "def run(config): return 1"})
    monkeypatch.syspath_prepend(tmp_path)
    step = ArtifactStep("a", "1", importlib.import_module("edited_module").run, lambda ctx: None)
    with LocalWorkers(1) as backend:
        runner = StepRunner(tmp_path / "store", backend)
        runner.plan([step])
        save(tmp_path, {"edited_module.py": "def run(config): return 22"})
        with pytest.raises(StepError, match="was edited after this run began"):
            runner.run([step])
    del sys.modules["edited_module"]
