"""compare, tune and mix, and their sections of the report."""

import csv
import json
from dataclasses import asdict

import numpy as np
import pytest
from click.testing import CliRunner
from marin_scaling import compare_variants, design_mixtures, fit_mixture_law, fit_tuning, read_mixture_runs
from marin_scaling._cli import main
from mixture_trials import Corpus
from tuning_trials import search
from variant_trials import trial

CORPUS = Corpus(np.random.default_rng(0), sources=3)
PROXIES = [CORPUS.run(weights) for weights in design_mixtures(CORPUS.limits, 14)]
MIXED = [{f"w_{s}": w for s, w in run.weights.items()} | {"loss_s0": run.losses["s0"]} for run in PROXIES]
GRID = search([(1e7, 2e8), (3e7, 2e9)], 5e-4 * 2.0 ** np.arange(7), 2.0 ** np.arange(15, 20))
TUNED = [asdict(run) for run in GRID]
SWEEP = trial(np.random.default_rng(0), multiplier=1.5, budgets=3, seeds=2, noise=0.001)
SWEPT = [
    {name: getattr(run, name) for name in ("label", "budget", "flops", "params", "tokens", "seed")}
    | {"loss": run.metric}
    for run in SWEEP
]


def write(path, rows, separator=","):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row), delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(command, rows, separator=","):
        """The JSON, or the message of a failure."""
        write("runs.csv", rows, separator)
        result = CliRunner().invoke(main, [*command.split(), "runs.csv", "--json"], catch_exceptions=False)
        return result.output if result.exit_code else json.loads(result.stdout, parse_constant=pytest.fail)

    return call


def test_compare_gives_the_librarys_numbers_against_either_label(call):
    found = call("compare --predict 1e21", SWEPT)["variant"]
    expected = compare_variants(SWEEP, "baseline", 1e21)["variant"]
    assert found == json.loads(json.dumps(asdict(expected)))
    assert (found["verdict"], call("compare --baseline variant", SWEPT)["baseline"]["verdict"]) == ("better", "worse")


def test_tune_gives_the_librarys_numbers_from_a_batch_in_tokens_or_in_sequences(call):
    expected = [asdict(fit_tuning(GRID).predict(1e9, 2e10))]
    assert call("tune --model 1B:20B", TUNED)["runs"]["models"] == expected
    rows = [
        {
            "N": r.params,
            "D": r.tokens,
            "LR": r.learning_rate,
            "bs": r.batch_tokens / 512,
            "seq_len": 512,
            "loss": r.loss,
        }
        for r in GRID
    ]
    assert call("tune --model 1e9:2e10", rows)["runs"]["models"] == expected


def test_tune_refuses_a_batch_whose_thousands_look_like_decimals(call):
    assert "Line 2: '32.768' in column 'batch_tokens'" in call("tune", [TUNED[0] | {"batch_tokens": "32.768"}])


def test_tune_names_a_second_setting_that_was_searched(call):
    rows = [row | {"beta2": beta} for beta in (0.95, 0.99) for row in TUNED]
    assert any("Column 'beta2'" in note for note in call("tune", rows)["runs"]["warnings"])


def test_mix_gives_the_librarys_numbers_and_a_prediction_for_each_row(call):
    write("new.csv", [{"W S1": "25%", "w_s0": "75%"}, {"W S1": "", "w_s0": "1"}])
    found = call("mix --weights w_* --losses loss_* --predict new.csv", MIXED)
    law = fit_mixture_law(read_mixture_runs("runs.csv"))
    assert found["weights"] == pytest.approx(law.propose().weights, abs=1e-4)
    assert found["predictions"] == [law.predict({"w_s0": 3, "w_s1": 1}), law.predict({"w_s0": 1})]
    assert "In new.csv: There is no column for 'w_s2'" in found["warnings"][0]


@pytest.mark.parametrize("cell", [lambda w: f"{100 * w:.4f}", lambda w: f"{100 * w:.4f} %", lambda w: f"{w:.6f}"])
@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_weights_as_people_write_them(tmp_path, cell, separator, mark):
    rows = [{k: (cell(v) if k[0] == "w" else str(v)).replace(".", mark) for k, v in row.items()} for row in MIXED]
    write(tmp_path / "runs.csv", rows, separator)
    for run, proxy in zip(read_mixture_runs(tmp_path / "runs.csv"), PROXIES, strict=True):
        shares = np.array(list(run.weights.values())) / sum(run.weights.values())
        assert [*shares, run.losses["loss_s0"]] == pytest.approx([*proxy.weights.values(), proxy.losses["s0"]])


def test_mix_keeps_to_its_limits(call):
    flags = "--given w_*=1 --floor s2=10% --source-tokens w_s0=1M --target-tokens 10M --max-epochs 2"
    found = call(f"mix {flags}", MIXED)
    assert found["weights"] == pytest.approx({"w_s0": 0.2, "w_s1": 0.7, "w_s2": 0.1})
    assert list(found["given"].values()) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        ("--cap w_*=0.3", MIXED, "caps, which add up to only 90%: 'w_s0' 30%"),
        ("--cap web=0.3", MIXED, "no source 'web'"),
        ("--floor s0=much", MIXED, "'much' is not a number"),
        ("--max-epochs 2", MIXED, "needs both --source-tokens and --target-tokens"),
        ("--pull -1", MIXED, "pull must be"),
        ("--weights w_s0,w_s1", MIXED, "Add --weights w_s2"),
        ("--losses *", MIXED, "both as a weight and as a loss"),
        ("", [*MIXED, MIXED[0] | {"w_s1": -0.2}], "Line 16: A run gives 'w_s1' a weight of -0.2"),
        ("--losses acc_*", [row | {"acc_arc": 0.4} for row in MIXED], "'acc_arc' is an accuracy"),
        ("", MIXED[:2], "too few"),
        ("", MIXED * 143, "1 to 2,000 runs"),
        ("", [{f"{k}_{i}": 1 for k in ("w", "loss") for i in range(50)}], "at most 40 losses"),
    ],
)
def test_mix_refuses_with_the_cause(call, flags, rows, message):
    assert message in call(f"mix {flags}", rows)


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ([*MIXED, MIXED[0] | {"w_s1": 5}], "1 of 15 rows add up to neither 1 nor 100 (line 16"),
        ([*MIXED, MIXED[0] | {"loss_s0": 0.3}], "Line 16: its 'loss_s0' of 0.3 is far from"),
        ([row | {"steps": n, "loss_s0": row["loss_s0"] * n**-0.1} for n in (1, 4) for row in MIXED], "params=steps"),
    ],
)
def test_mix_names_what_disagrees(call, rows, note):
    assert note in call("mix", rows)["warnings"][0]


def test_each_command_takes_its_own_rows_of_a_ladders_table(call):
    def completed(role, row):
        losses = {"s0/loss": row["loss"] * 0.9, "s1/loss": row["loss"] * 1.1}
        sizes = {"budget": 2e16, "params": 1e7, "tokens": 2e8, "seed": 0} | row
        usual = {"label": "baseline", "role": role, "lr": 0.01, "batch_tokens": 4096, "w_s0": 1, "w_s1": 0, "w_s2": 0}
        return usual | {"flops": 6 * sizes["params"] * sizes["tokens"]} | sizes | losses

    def loss_named(row, name):
        return {"loss" if key == name else key.replace("learning_rate", "lr"): cell for key, cell in row.items()}

    rows = [completed("sweep", row) for row in SWEPT]
    rows += [completed("target", SWEPT[0] | {"budget": 1e21, "flops": 1e21, "params": 3e9, "tokens": 5.5e10})]
    rows += [completed("tuning", loss_named(row, "loss")) for row in TUNED]
    rows += [completed("proxy", loss_named(row, "loss_s0") | {"label": "search"}) for row in MIXED]
    fitted, mixed = call("fit", rows), call("mix", rows)
    assert fitted["variant"]["alpha"] == call("fit", SWEPT)["variant"]["alpha"]
    assert (list(fitted), len(fitted["baseline"]["budgets"])) == (["baseline", "variant"], 3)
    assert call("compare", rows)["variant"]["multiplier"] == call("compare", SWEPT)["variant"]["multiplier"]
    assert call("tune", rows)["baseline"]["exponents"] == fit_tuning(GRID).exponents
    assert (list(mixed["losses"]), mixed["skill"]["runs"]) == (["s0/loss", "s1/loss"], 14)


def test_the_sections_show_their_findings_and_keep_names_as_text():
    pytest.importorskip("matplotlib", reason="needs the plots extra")
    report = pytest.importorskip("marin_scaling.report", reason="needs the plots extra")
    name = "</svg><script>$\\x^{$"
    proxies = [type(run)({s + name: w for s, w in run.weights.items()}, {name: run.losses["s0"]}) for run in PROXIES]
    proposal, variants = fit_mixture_law(proxies).propose(), compare_variants(SWEEP, "baseline").values()
    sections = [
        report.variants_section(variants),
        report.tuning_section({name: GRID}, {name: [fit_tuning(GRID).predict(1e9, 2e10)]}),
        report.mixture_section(proposal, "Checked by two runs."),
    ]
    html = report.write_report(None, [], sections=sections)
    assert ("<script>" in html, html.count("<svg")) == (False, 3)
    for text in (f"lower the loss by {proposal.gain:.1%}", "Checked by two runs.", "less compute than", "20.0B"):
        assert text in html
