"""Classes and functions from a user's own file."""

import shutil
import sys

import pytest
from marin_steps import ArtifactStep, LocalWorkers, StepError, StepRunner, code_identity, import_file
from toys import names, save

IDEAS = """
    from dataclasses import dataclass

    import toys
    from tools.helper import SCALE

    @dataclass(frozen=True)
    class Lion:
        rate: float = 1.0

        def apply(self):
            import late.plain.inner

            return self.rate * SCALE + late.plain.inner.SHIFT

        def names(self):
            return toys.names([])

    def unused():
        return 1
"""


def ideas(folder, scale=2, shift=0, source=IDEAS, name="ideas.py"):
    files = {
        name: source,
        "tools/helper.py": f"SCALE = {scale}",
        "late/__init__.py": "",
        "late/plain/inner.py": f"SHIFT = {shift}",
    }
    save(folder, files)
    return import_file(folder / name)


def apply(config):
    return config[0].apply()


def applied(lion, *identity):
    return ArtifactStep("apply", "1", apply, lambda ctx: (lion, *identity))


def test_files_of_one_name_do_not_clash_and_reach_a_worker(tmp_path):
    first, second = ideas(tmp_path / "a::[1]").Lion, ideas(tmp_path / "b", scale=3, shift=1).Lion
    assert import_file(tmp_path / "a::[1]/ideas.py").Lion is first
    assert "tools" not in sys.modules
    steps = [applied(kind(), code_identity(kind)) for kind in (first, second)]
    with LocalWorkers(1) as backend:
        runner = StepRunner(tmp_path / "store", backend)
        runner.run(steps)
        edited = ideas(tmp_path / "b", scale=5).Lion
        steps.append(applied(edited(), code_identity(edited)))
        StepRunner(runner.prefix, backend).run(steps[-1:])
    assert [runner.result(each) for each in steps] == [2, 4, 5]
    assert not list(tmp_path.rglob("__pycache__"))


def remove(config):
    shutil.rmtree(config)


def test_a_worker_needs_no_copy_of_the_files(tmp_path):
    lion = ideas(tmp_path / "a", shift=5).Lion()
    gone = ArtifactStep("gone", "1", remove, lambda ctx: str(tmp_path / "a"))
    later = ArtifactStep("apply", "1", apply, lambda ctx: (lion, ctx.artifact_path(gone)))
    with LocalWorkers(1) as backend:
        runner = StepRunner(tmp_path / "store", backend)
        runner.run([later])
    assert runner.result(later) == 7


def test_an_identity_follows_the_code_and_nothing_else(tmp_path):
    def identity(folder, **changes):
        return code_identity(ideas(tmp_path / folder, **changes).Lion, leave_out=["toys"])

    reworded = IDEAS.replace("return 1", "return 2").replace("* SCALE", "*  (SCALE)") + "    # A comment."
    assert identity("a") == identity("b", source=reworded) == identity("c", name="my-ideas.v2.py")
    edited = IDEAS.replace("* SCALE", "/ SCALE"), IDEAS.replace("= 1.0", "= 2.0")
    others = [identity("a", scale=3), identity("a", shift=1), *(identity("a", source=each) for each in edited)]
    assert len({identity("a"), *others, code_identity(ideas(tmp_path / "a").Lion)}) == 6
    assert code_identity(ideas(tmp_path / "a").unused) != code_identity(ideas(tmp_path / "b", source=reworded).unused)


def test_classes_of_one_name_are_never_served_each_others_result_in_silence(lenient, tmp_path):
    first, copy, other = (ideas(tmp_path / name, scale).Lion() for name, scale in [("a", 2), ("b", 2), ("c", 3)])
    with pytest.raises(StepError, match=r"different classes of one name in it \(code changed: tools.helper:SCALE"):
        lenient.run([applied(first), applied(other)])
    lenient.run([applied(first), applied(copy)])
    assert not lenient.run([applied(copy)]).stale
    assert names(lenient.run([applied(other)]).stale) == ["apply"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = (", r"SyntaxError.*line 1"), ("\nimport absent", r"No module named 'absent' \(.*bad.py, line 2")],
)
def test_a_file_that_cannot_be_imported_is_named_with_the_line(tmp_path, source, message):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(StepError, match=message):
        import_file(tmp_path / "bad.py")
    with pytest.raises(StepError, match=r"There is no file .*absent\.py"):
        import_file(tmp_path / "absent.py")
