"""[search]: proxies, their limits, and the comparison of the found mixture with the given one."""

import json
import random

import pytest
from click.testing import CliRunner
from in_process import run

from experiments.cli import main


@pytest.fixture
def searching(fresh):
    """A third source, of random letters, has most of the weight and is not scored."""
    letters = random.Random(0)
    texts = ("".join(letters.choices("QXZJKV0123456789", k=400)) for _ in range(1000))
    (fresh.folder / "noise.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    fresh.edit("validation_rows = 128", 'validation_rows = 128\nvalidation = ["prose", "code"]')
    search = "[search]\nflops = 1e9\nruns = 12"
    fresh.edit("[recipe]", f'[sources.noise]\npath = "noise.jsonl"\nweight = 2\n{search}\n[recipe]')
    return fresh


@pytest.mark.full
def test_it_drops_noise_repeats_as_the_target_will_and_reuses_its_proxies(searching):
    searching.edit("weight = 0.3", "weight = 0.3\nmin_share = 0.2\nunique_tokens = 5e4")
    outcome = run(searching, until="search")
    weights = outcome["search"]["weights"]
    assert sum(weights.values()) == pytest.approx(1)
    assert weights["noise"] < 0.1 < 0.2 - 1e-6 < weights["code"]
    assert outcome["search"]["checked_gain"] > 0
    assert {row["width"] for row in outcome["rows"]} == {"8"}
    assert all(
        float(row["unique_tokens"]) < float(row["tokens"]) for row in outcome["rows"] if float(row["w_code"]) > 0.4
    )

    searching.edit("runs = 12", "runs = 14")
    more = run(searching, until="search")
    proxies = [{row["fingerprint"] for row in each["rows"] if row["role"] == "proxy"} for each in (outcome, more)]
    assert (len(proxies[1] - proxies[0]), len(proxies[1])) == (2, 14)


@pytest.mark.full
def test_the_ladder_then_compares_found_with_given(searching):
    searching.edit("runs = 12", "runs = 8")
    outcome = run(searching, until="forecast")
    assert (outcome["baseline"], outcome["variants"]["found"]["verdict"]) == ("given", "better")
    assert "In runs of their own" in outcome["page"]


@pytest.mark.parametrize(
    ("limits", "named"),
    [
        ({"weight = 0.7": "min_share = 0.6", "weight = 0.3": "min_share = 0.6"}, ["prose", "code"]),
        ({"weight = 0.7": "min_share = 0.6\nmax_share = 0.5"}, ["prose"]),
        ({"weight = 0.3": "unique_tokens = 1e3\nmax_epochs = 2"}, ["code", "max_epochs"]),
        ({"runs = 12": "objective = { noise = 1 }"}, ["noise", "search.objective"]),
    ],
)
def test_limits_that_cannot_be_met_fail_in_the_plan_with_the_sources_named(searching, limits, named):
    for line, limit in limits.items():
        searching.edit(line, f"{line}\n{limit}")
    result = CliRunner().invoke(main, ["plan", str(searching.file)])
    assert (result.exit_code, [name for name in named if name not in result.stderr]) == (1, []), result.output
