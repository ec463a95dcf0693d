"""The command, as a user types it. Most calls are made in this process, which is many times quicker."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import marin_steps
import pytest
from click.testing import CliRunner
from marin_steps import StepRunner
from marin_steps._cli import main
from toys import TESTS, held_step, is_running, read, save, start_runner, wait_until, write

PIPELINE = """
    import fsspec
    from marin_steps import ArtifactStep, step

    @step(name="text/words")
    def words(corpus, output_path):
        with open(corpus) as text, fsspec.open(f"{output_path}/words.txt", "w") as file:
            file.write("\\n".join(text.read().split()))

    @step
    def count(words, shortest):
        if shortest < 0:
            raise ValueError("shortest is negative")
        with fsspec.open(f"{words.path}/words.txt", "r") as file:
            return sum(len(word) >= shortest for word in file.read().split())

    def build():
        return [count(words(ArtifactStep.adopt("corpus", "1", "corpus.txt")), shortest=3)]

    def broken():
        return 1 / 0

    def numbers():
        return [1, 2]
"""
COMMAND = Path(sys.executable).with_name("marin-steps")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    save(tmp_path, {"recipe.py": PIPELINE, "corpus.txt": "to be or not to be that"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def call(line, status=0):
        """Gives standard output, or standard error if the command is to fail."""
        monkeypatch.setattr(sys, "path", list(sys.path))
        marin_steps._code.reach._as_imported.clear()
        try:
            call.last = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        finally:
            sys.modules.pop("recipe", None)
        assert call.last.exit_code == status, call.last.output
        return call.last.stderr if status else call.last.stdout

    return call


def edit(old, new):
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace(old, new))


def words_file(store="marin-store"):
    return next(Path(store).glob("text/words/*/words.txt"))


def test_plan_and_run(cli):
    assert cli("plan recipe:build").endswith("never built\n3 to build, 0 stale, 0 cached\n")
    assert not os.path.exists("marin-store")
    assert cli("run recipe:build text/*") == "2 built, 0 cached\n"
    assert cli("run recipe.py:build") == "1 built, 2 cached\n"
    assert "count@1 started" in cli.last.stderr
    edit("shortest=3", "shortest=4")
    assert cli("plan recipe:build").endswith(" shortest: 3 -> 4\n1 to build, 0 stale, 2 cached\n")
    *_, last = json.loads(cli("plan recipe:build --json"))
    assert (last["name"], last["state"], last["reasons"]) == ("count", "build", ["shortest: 3 -> 4"])
    summary = json.loads(cli("run recipe:build --json"))
    assert [entry["fingerprint"] for entry in summary["built"]] == [last["fingerprint"]]


def test_the_store_is_the_option_or_the_variable(cli, monkeypatch):
    monkeypatch.setenv("MARIN_PREFIX", "second")
    cli("run recipe:build --store first")
    cli("run recipe:build")
    assert sorted(path.name for path in Path().iterdir() if path.is_dir()) == ["first", "second"]


def test_a_failure_names_its_step_and_log(cli):
    edit("shortest=3", "shortest=-1")
    error = cli("run recipe:build --json", status=1)
    (failure,) = json.loads(cli.last.stdout)["failed"]
    assert error.endswith(f"count@1: ValueError: shortest is negative\n    log: {failure['log']}\n")
    assert "Traceback" in Path(failure["log"]).read_text() and "Traceback" not in error


def test_a_stale_step_is_refused_accepted_or_rebuilt(cli):
    cli("run recipe:build")
    edit(">= shortest", "> shortest")
    assert "code changed: recipe:count" in cli("plan recipe:build")
    assert "Some steps are stale" in cli("plan recipe:build --strict", status=1)
    assert "code changed: recipe:count" in cli("run recipe:build", status=1)
    assert cli("run recipe:build --stale warn") == "0 built, 3 cached (1 stale)\n"
    assert "Warning" in cli.last.stderr
    assert cli("accept recipe:build *").endswith("1 accepted\n")
    cli("plan recipe:build --strict")
    shown = cli("show recipe:build count")
    assert "result = 2" in shown and "code changed: recipe:count" in shown
    assert cli("rebuild recipe:build count@1") == "1 built, 2 cached\n"
    assert "result = 1" in cli("show recipe:build count")
    edit("> shortest", "< shortest")
    assert cli("run recipe:build --stale rebuild") == "1 built, 2 cached\n"


def test_other_options_in_the_decorator_do_not_make_a_step_stale(cli):
    cli("run recipe:build")
    edit("import ArtifactStep,", "import ArtifactStep, Resources,")
    edit("@step\n", "@step(resources=Resources(gpus=8), cost=2)\n")
    assert cli("plan recipe:build").endswith("0 to build, 0 stale, 3 cached\n")


def test_show_gives_a_record_with_its_lineage(cli, tmp_path):
    assert "count@1: not built" in cli("show recipe:build count", status=1)
    cli("run recipe:build")
    (record,) = json.loads(cli("show recipe:build count --json"))
    assert [each["name"] for each in record["lineage"].values()] == ["text/words", "corpus"]
    shown = cli(f"show recipe:build {record['fingerprint'][:8]}")
    assert all(part in shown for part in (record["digest"], "shortest = 3", f"adopted from {tmp_path}/corpus.txt"))
    assert "words.txt" in cli("show recipe:build text/words")


def test_verify_reads_what_a_cached_check_trusts(cli):
    assert cli("verify recipe:build").endswith("0 intact, 0 damaged, 3 absent\n")
    cli("run recipe:build")
    assert cli("verify recipe:build").endswith("3 intact, 0 damaged, 0 absent\n")
    # A disk that rots changes no time stamp, so here the record is given the new one.
    words_file().write_text(words_file().read_text().upper())
    store, status = StepRunner()._store, words_file().stat()
    (record,) = store.records_named("text/words")
    record.files["words.txt"]["stamp"] = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
    store.replace(record)
    assert cli("plan recipe:build").endswith("3 cached\n")
    assert "differ from their records" in cli("verify recipe:build", status=1)
    assert "words.txt has other content\n" in cli.last.stdout
    cli("rebuild recipe:build text/words")
    assert cli("verify recipe:build text/words").endswith("1 intact, 0 damaged, 0 absent\n")


def test_graph(cli):
    cli("run recipe:build text/words")
    mermaid, dot = cli("graph recipe:build"), cli("graph recipe:build --format dot")
    assert all(part in mermaid for part in ("flowchart LR", "n0 --> n1", "n1 --> n2", 'cached"]:::cached', ":::build"))
    assert dot.startswith("digraph") and dot.endswith("  n1 -> n2;\n}\n")


def test_gc_lists_first_and_deletes_only_what_a_runner_made(cli, any_prefix):
    cli(f"run recipe:build --store {any_prefix}")
    write(f"{any_prefix}/count/1-0123456789ab/mine.txt", "not a step's")
    edit('name="text/words"', 'name="text/words", version="2"')
    cli(f"run recipe:build --store {any_prefix}")
    listing = cli(f"gc recipe:build --store {any_prefix}")
    assert "text/words/1-" in listing and "2 artifacts (23 bytes) unused. Nothing was deleted" in listing
    assert cli(f"gc recipe:build --store {any_prefix}") == listing
    assert cli(f"gc recipe:build --store {any_prefix} --delete").endswith("2 artifacts (23 bytes) deleted.\n")
    assert cli(f"gc recipe:build --store {any_prefix}") == "0 artifacts (0 bytes) unused.\n"
    assert cli(f"verify recipe:build --store {any_prefix}").endswith("3 intact, 0 damaged, 0 absent\n")
    assert read(f"{any_prefix}/count/1-0123456789ab/mine.txt") == "not a step's"


def test_gc_spares_a_step_that_is_running(cli, signals):
    source = f"[held_step({str(signals.folder)!r}, with_child=False)]"
    with start_runner(os.path.abspath("marin-store"), "InProcess()", source) as process:
        try:
            signals.wait_for(1)
            assert cli("gc recipe:build --delete") == "0 artifacts (0 bytes) deleted.\n"
        finally:
            process.kill()
    assert held_step(signals.folder, with_child=False)._key in cli("gc recipe:build --delete")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run recipe", "is not of the form module:function"),
        ("run absent:build", "No module named 'absent'"),
        ("run absent.py:build", "There is no file absent.py"),
        ("run recipe:absent", "has nothing called absent"),
        ("run recipe:broken", "recipe.py, line 21"),
        ("run recipe:numbers", "Expected steps, and got 1"),
        ("run recipe:count", "missing a required argument"),
        ("run recipe:build cuont", "Did you mean count?"),
        ("run recipe:build --store corpus.txt", "corpus.txt"),
        ("graph recipe:build --store corpus.txt", "corpus.txt"),
        ("gc recipe:build --store nosuch://x", "Cannot open nosuch://x"),
    ],
)
def test_a_mistake_gives_one_message(cli, line, message):
    error = cli(line, status=1)
    assert error.startswith("Error: ") and message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    "typed", ["./recipe.py:build", "recipe:build()", "../{}/recipe:build", "../{}/recipe.py:build"]
)
def test_other_ways_to_name_a_pipeline(cli, tmp_path, typed):
    assert cli(f"plan {typed.format(tmp_path.name)}") == cli("plan recipe:build")


def test_the_installed_command_runs_workers_and_ends_them_on_ctrl_c(cli, signals, monkeypatch):
    done = subprocess.run([COMMAND, "run", "recipe:build", "--workers", "1"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "3 built, 0 cached\n"), done.stderr
    assert cli("run recipe:build --stale error") == "0 built, 3 cached\n"
    # A shell turns the signal off for background jobs.
    source = "import signal, toys\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    save(".", {"slow.py": source + f"steps = toys.held_step({str(signals.folder)!r})"})
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    with subprocess.Popen([COMMAND, "run", "slow:steps", "--workers", "1"], stderr=subprocess.PIPE, text=True) as run:
        held = signals.wait_for(1)
        run.send_signal(signal.SIGINT)
        error = run.stderr.read()
    assert run.returncode == 1 and error.endswith("Aborted!\n") and "Traceback" not in error
    wait_until(lambda: not any(map(is_running, held)))
