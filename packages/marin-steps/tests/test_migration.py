"""Steps that are spelt in a new way, and keep their outputs where they lie."""

import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
from marin_steps import ArtifactStep, StaleError, StepError, StepRunner, import_file
from marin_steps.migration import Migration, canonical
from toys import TESTS, names, output, save, text_step, write_noise


def respell(prefix, *pairs):
    """Aliases each new step to the old one. Inputs come first."""
    for new, old in pairs:
        runner, migration = StepRunner(prefix), Migration(prefix)
        node = runner._graph([new]).targets[0]
        migration.alias(new.name, new.version, node.config, [each.key for each in node.inputs], runner.key(old))
        migration.commit()
    return StepRunner(prefix, progress=False)


def test_an_aliased_step_is_served_rebuilt_and_kept_under_the_old_key(any_prefix):
    old_a, new_a = text_step("a"), text_step("renamed", text="A")
    old_b, new_b = text_step("b", old_a), text_step("b", new_a)
    StepRunner(any_prefix, progress=False).run([old_b])
    folders = [each.path(any_prefix) for each in (old_a, old_b)]
    runner = respell(any_prefix, (new_a, old_a), (new_b, old_b))
    assert [runner.path(new_a), runner.path(new_b)] == [new_a.path(any_prefix), new_b.path(any_prefix)] == folders
    below = text_step("c", new_b, old_b)
    assert names(runner.run([below]).built) == ["c"]
    assert output(below, runner) == "ababc"
    assert list(runner._store.read(runner.key(below)).inputs) == [old_b._key]
    assert runner.garbage([below], delete=True) == []
    assert names(runner.run([], rebuild=[new_a]).built) == ["renamed"]
    assert output(old_a, runner) == "A" and runner.is_intact(old_a)
    with pytest.raises(StaleError, match="input renamed@1 now has other content"):
        runner.run([new_b])


@pytest.mark.parametrize("kind", [set, dict.fromkeys, OrderedDict.fromkeys])
def test_the_order_of_paths_in_a_config_is_that_of_the_stored_keys(runner, kind):
    def both(*inputs):
        return ArtifactStep("both", "1", len, lambda ctx: kind(map(ctx.artifact_path, inputs)))

    a, b, c, y, z = map(text_step, "abcyz")
    runner.run([both(b, a, c)])
    migration = Migration(runner.prefix)
    for new, old in (y, b), (z, a):
        migration.alias(new.name, "1", new.canonical_config(), [], old._key)
    (stored,) = (each for each in migration.steps() if each.name == "both")
    migration.alias("both", "1", stored.config, stored.inputs, stored.key)
    migration.commit()
    assert StepRunner(runner.prefix).has(both(y, z, c))


def test_either_copy_of_the_table_serves_and_two_damaged_ones_stop_the_run(runner):
    old, new = text_step("old"), text_step("new")
    runner.run([old])
    respell(runner.prefix, (new, old))
    copies = sorted(Path(runner.prefix).glob(".steps/aliases.*"))
    for copy in copies:
        for harm in Path.unlink, lambda path: path.write_text(path.read_text().replace("old", "odd")):
            harm(copy)
            assert not StepRunner(runner.prefix).run([new]).built
            assert copies[0].read_bytes() == copies[1].read_bytes()
    for copy in copies:
        copy.write_text("{")
    with pytest.raises(StepError, match="migrate the store again"):
        StepRunner(runner.prefix).run([new])


def test_added_and_replaced_results(runner):
    run = text_step("run", run=write_noise)
    loss = ArtifactStep("loss", "1", len, lambda ctx: [ctx.artifact_path(run)])
    twice = ArtifactStep("twice", "1", str, lambda ctx: ctx.resolved(loss) * 2)
    StepRunner(runner.prefix, owner="me").run([run])
    for _ in range(2):
        migration = Migration(runner.prefix)
        key = migration.add_result("loss", "1", canonical([f"/<store>/{run._key}"]), [run._key], 2.5)
        migration.commit()
    runner = StepRunner(runner.prefix, owner="you")
    assert [each.left_because for each in runner.garbage([run])] == ["it is used by me"]
    assert names(runner.run([twice]).built) == ["twice"]
    migration.replace_result(key, 3.5)
    assert not runner.run([twice]).built
    assert (runner.result(loss), runner.result(twice)) == (3.5, "5.0")
    with pytest.raises(StaleError, match="loss@1: input run@1"):
        runner.run([loss], rebuild=[run])


def test_accepted_packages_may_change_once_and_other_code_may_not(runner, tmp_path):
    def steps(folder, toolkit, mine):
        source = f"import mine\ndef run(config): return {toolkit} + mine.VALUE"
        save(tmp_path / folder, {"toolkit.py": source, "mine.py": f"VALUE = {mine}"})
        return [ArtifactStep("sum", "1", import_file(tmp_path / folder / "toolkit.py").run, lambda ctx: None)]

    runner.run(steps("a", 1, 1))
    Migration(runner.prefix).accept_code(["toolkit"])
    (entry,) = runner.plan(steps("b", 2, 2))
    assert (entry.state, entry.changed_modules, entry.has_other_reasons) == ("stale", ("mine",), False)
    assert not runner.run(steps("c", 2, 1)).built
    assert runner.plan(steps("d", 3, 1))[0].changed_modules == ("toolkit",)


def test_the_steps_of_a_version_1_store_are_listed_and_its_unfinished_one_resumes_under_an_alias(tmp_path):
    store = shutil.copytree(TESTS / "stored/store-v1", tmp_path / "store")
    migration = Migration(store)
    _, unfinished, words = migration.steps()
    assert (unfinished.is_finished, unfinished.config, unfinished.inputs) == (False, None, (words.key,))
    assert (words.is_finished, words.is_intact, words.is_active) == (True, True, False)
    new = ArtifactStep(
        "new", "2", import_file(TESTS / "toys.py").read, lambda ctx: f"{ctx.output_path}/tally", resumable=True
    )
    migration.alias("new", "2", new.canonical_config(), [], unfinished.key)
    migration.commit()
    with pytest.raises(StaleError):
        StepRunner(store).check([new])
    migration.accept_code(["toys"])
    StepRunner(store).run([new])
    assert StepRunner(store).result(new) == " 6"
    Path(words.folder, "words.txt").write_text("cut")
    assert not migration.steps()[2].is_intact
