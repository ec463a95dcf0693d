"""What later releases must keep: the exported interface, and the README's examples."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path

import marin_scaling
import pytest
from click.testing import CliRunner
from marin_scaling._cli import main
from marin_scaling._isoflop.laws import MinimaRecord

TESTS = Path(__file__).parent
README = (TESTS.parent / "README.md").read_text(encoding="utf-8")


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def interface(module, *reachable):
    for value in [*(getattr(module, name) for name in module.__all__), *reachable]:
        if inspect.isfunction(value):
            yield value.__name__ + signature(value)
        elif issubclass(value, Exception):
            yield f"class {value.__name__}({value.__base__.__name__})"
        else:
            has_fields = dataclasses.is_dataclass(value) or issubclass(value, tuple)
            yield f"class {value.__name__}{signature(value) if has_fields else ''}"
            for attribute, member in vars(value).items():
                if not attribute.startswith("_") and (callable(member) or isinstance(member, property)):
                    yield f"    .{attribute}{signature(member) if callable(member) else ''}"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def needs_plots():
    pytest.importorskip("matplotlib", reason="needs the plots extra")
    return pytest.importorskip("marin_scaling.report", reason="needs the plots extra")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in zip(re.findall(r"Save this.*? as `(.*?)`", README), blocks("csv"), strict=True):
        (tmp_path / name).write_text(text)
    return tmp_path


def test_exported_names_and_signatures():
    pinned = (TESTS / "interface.txt").read_text().splitlines()
    assert list(interface(marin_scaling, MinimaRecord)) == pinned


def test_the_reports_names_and_signatures():
    assert list(interface(needs_plots())) == (TESTS / "report_interface.txt").read_text().splitlines()


@pytest.mark.parametrize("plots", [False, True])
@pytest.mark.full
def test_the_readmes_python_runs(folder, plots):
    if plots:
        needs_plots()
    first, *others = blocks("python")
    examples = [block for block in others if ("marin_scaling.report" in block) == plots]
    with pytest.warns(marin_scaling.ScalingWarning, match="6ND"):
        exec("\n".join([first, *examples]), {})
    assert (folder / "law.pdf").exists() == plots


@pytest.mark.parametrize("plots", [False, True])
@pytest.mark.full
def test_the_readmes_commands_run(folder, plots):
    plain, drawing = (shlex.split(line)[1:] for line in blocks("sh")[1].splitlines())
    result = CliRunner().invoke(main, drawing if plots and needs_plots() else plain)
    assert (result.exit_code, result.stdout.count("Warning")) == (0, 1)
    assert (folder / "report.html").exists() == plots


@pytest.mark.parametrize("line", "".join(blocks("sh")[2:]).splitlines())
def test_the_readmes_other_commands_run(folder, line):
    result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
