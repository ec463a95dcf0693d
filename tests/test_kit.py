"""The run kit, as a script uses it."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from marin_steps import InProcess, import_file
from marin_train import AdamW, ModelConfig, load_hf, load_model

from experiments import examples
from experiments.errors import LadderError
from experiments.runs import Corpus, Lab, Mixture, Run, Scoring, Source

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


def test_trunks_of_different_lengths_are_trained_side_by_side(lab, run, capsys):
    annealed = replace(run, data=replace(run.data, stages={0.8: {"prose": 1}}))
    lab.measure([run], SCORING)
    lab.measure([annealed, replace(annealed, tokens=2 * run.tokens)], SCORING)
    assert re.findall(r"\[(\d/\d).*trunks/.* built in", capsys.readouterr().err) == ["1/2", "2/2"]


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
