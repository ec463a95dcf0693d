"""The run kit, as a script uses it."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from marin_steps import InProcess, Resources, StepError, import_file
from marin_train import AdamH, AdamW, Cosine, ModelConfig, Rope, WarmupStableDecay, load_hf, load_model

from experiments import examples
from experiments.errors import LadderError
from experiments.runs import RECIPES, Corpus, Lab, Mixture, Run, Scoring, Source, Tokenizer, training_step

EXAMPLES = Path(examples.__file__).parent
SCORING = Scoring(["prose", "code"], rows=32)
SHAPE = 267, 8, 1, 4, 2, 32


@pytest.fixture
def lab(fresh):
    return Lab(str(fresh.store), backend=InProcess())


@pytest.fixture
def run(fresh):
    sources = {name: Source(path=str(fresh.folder / f"{name}.jsonl"), validation_share=0.1) for name in SCORING.sources}
    data = Mixture(Corpus(sources), {"prose": 1, "code": 1})
    return Run(data, ModelConfig(*SHAPE), AdamW(0.02), 40 * 8 * 16, batch_size=8, seq_len=16)


def weights(model):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model)]


def test_a_run_is_trained_once_however_it_is_scored(lab, run):
    (both,), (code,) = (
        lab.measure([run], SCORING),
        lab.measure([replace(run, label="again")], Scoring(["code"], rows=32)),
    )
    assert len(lab.trained) == 1
    assert code.scores.loss == both.scores.sources["code"].loss != both.scores.sources["prose"].loss


def identity(run):
    return training_step(run, Resources()).fingerprint()


def test_a_run_has_one_identity_however_it_is_spelt(run):
    recipe = RECIPES["laptop"]
    plain = recipe.run(run.data, size := recipe.sized(16, 1e5), budget=1e9)
    rates = vars(size.optimizer_config).copy()
    z_loss, schedule = rates.pop("z_loss"), WarmupStableDecay(rates.pop("warmup"), rates.pop("decay"))
    spelt = replace(
        plain,
        data=replace(run.data, weights={"code": 0.5, "prose": 0.5}),
        model=ModelConfig(**vars(size.model_config), rope=Rope(300)),
        optimizer=AdamH(**rates),
        schedule=schedule,
        z_loss=z_loss,
        numerics=replace(plain.numerics, rope_theta=1.0),
        budget=None,
    )
    assert identity(spelt) == identity(plain) != identity(replace(spelt, z_loss=None))
    whole, in_floats = AdamW(1, weight_decay=0), AdamW(1.0, weight_decay=0.0)
    assert identity(replace(run, optimizer=whole)) == identity(replace(run, optimizer=in_floats, schedule=Cosine()))


def test_each_seed_has_its_own_order_of_rows_unless_the_mixture_fixes_it(lab, run):
    def orders(data):
        runs = [replace(run, data=data, seed=seed, optimizer=AdamW(rate)) for seed in (0, 1) for rate in (0.01, 0.02)]
        return [each.result.rows_identity for each in lab.measure(runs, SCORING)]

    first, also_first, second, also_second = orders(run.data)
    assert first == also_first != second == also_second
    assert len(set(orders(replace(run.data, seed=5)))) == 1


def test_a_run_starts_from_another_run_or_from_its_folder(lab, run):
    (base,) = lab.measure([run], SCORING)
    on_code = replace(run, data=replace(run.data, weights={"code": 1}), optimizer=AdamW(0.005))
    by_run, by_folder = lab.measure([replace(on_code, init=run), replace(on_code, init=base.folder)], SCORING)
    assert all(each.result.curve[0][1] < base.result.curve[0][1] - 1.5 for each in (by_run, by_folder))
    assert identity(replace(on_code, init=replace(run, seed=1))) != identity(by_run.run)

    with pytest.raises(LadderError, match="brings its own model"):
        replace(run, model=ModelConfig(267, 16, 1, 4, 4, 32), init=run)
    learnt = Mixture(Corpus(run.data.corpus.sources, Tokenizer(train=267 + 5)), {"code": 1})
    with pytest.raises(StepError, match="needs the tokenizer of `init`"):
        lab.measure([replace(on_code, data=learnt, init=run)], SCORING)


def test_an_export_has_the_runs_weights_and_row_length(lab, run, tmp_path):
    (measured,) = lab.measure([run], SCORING)
    lab.export(measured.trial, str(tmp_path / "export"))
    exported = load_hf(str(tmp_path / "export"))
    assert weights(exported) == weights(load_model(measured.folder))
    assert exported.config.max_positions == 16


def test_branches_share_a_trunk_and_equal_whole_runs_bit_for_bit(lab, run, tmp_path):
    endings = [{"prose": 1}, {"code": 1}]
    branches = [run, *(replace(run, data=replace(run.data, stages={0.8: ending})) for ending in endings)]
    pieces = lab.stretches([lab.trial(branch, SCORING) for branch in branches])
    assert sum(piece.flops for piece in pieces) == pytest.approx(run.flops * (0.8 + 3 * 0.2))

    measured = lab.measure(branches, SCORING)
    assert len({each.scores.loss for each in measured}) == 3
    alone = Lab(str(tmp_path / "alone"), backend=InProcess())
    for each in measured:
        assert '"step": 32' in Path(each.folder, "metrics.jsonl").read_text()
        alone.runner.run([(whole := alone.trial(each.run, SCORING).training).lower()])
        assert weights(load_model(whole.path(alone.runner.prefix))) == weights(load_model(each.folder))
        assert alone.result(whole).curve == each.result.curve


@pytest.mark.full
def test_trunks_of_different_lengths_are_trained_side_by_side(lab, run, capsys):
    annealed = replace(run, data=replace(run.data, stages={0.8: {"prose": 1}}))
    lab.measure([run], SCORING)
    lab.measure([annealed, replace(annealed, tokens=2 * run.tokens)], SCORING)
    assert re.findall(r"\[(\d/\d).*trunks/.* built in", capsys.readouterr().err) == ["1/2", "2/2"]


@pytest.mark.full
def test_two_classes_of_one_name_never_share_a_result_and_an_edit_is_noticed(lab, run, tmp_path):
    def with_lion(file):
        return replace(run, optimizer=import_file(file).Lion(0.02))

    def fingerprint(file):
        return lab.trial(with_lion(file), SCORING).training.fingerprint()

    first, second = (Path(shutil.copy(EXAMPLES / "lion.py", tmp_path / name)) for name in ("first.py", "second.py"))
    second.write_text(first.read_text().replace("learning_rate / 3", "learning_rate / 30"))
    losses = [each.scores.loss for each in lab.measure(map(with_lion, (first, second)), SCORING)]
    assert losses[0] < losses[1]

    before = fingerprint(first)
    first.write_text(f"# A comment changes nothing.\n{first.read_text()}")
    assert fingerprint(first) == before
    first.write_text(first.read_text().replace("norm(1.0)", "norm(2.0)"))
    assert fingerprint(first) != before


def test_a_mixture_names_a_source_that_its_corpus_lacks(run):
    with pytest.raises(LadderError, match="Did you mean 'prose'"):
        replace(run.data, stages={0.5: {"porse": 1}})
