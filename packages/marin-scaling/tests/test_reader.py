import contextlib
import json
import math
import warnings
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_scaling import IsoFlopRecord, ScalingError, ScalingWarning, read_runs
from sweeps import table

RUNS = [
    IsoFlopRecord(1_234_567_000, 3.125, 1.5e18, 202_500_000, "wiki"),
    IsoFlopRecord(20_000_000_000, 2.75, 1.2e20, 1_000_000_000, "two words"),
]
ROWS = [{"label": r.label, "flops": r.flops, "params": r.params, "tokens": r.tokens, "loss": r.metric} for r in RUNS]
CLEAN = table(RUNS)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(text, name="runs.csv", encoding="utf-8", **options):
        (folder / name).write_bytes(text.encode(encoding))
        return read_runs(folder / name, **options)

    return read


@settings(max_examples=150)
@given(
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", " "), (",", "\u202f"), (".", "'")]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from(["", "Loss by tokens and params\n\n", "sep=;\n", "# Sweep 3, final\n"]),
    blank=st.sampled_from([None, 0, 4]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    loss=st.integers(1, 9999).map(lambda thousandths: thousandths / 1000),
    tokens=st.integers(10**5, 10**6) | st.integers(10**5, 10**13),
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(
    read, separator, marks, case, title, blank, newline, encoding, loss, tokens
):
    def number(value):
        text = (f"{value:,.0f}" if value > 10 else f"{value:.3f}").translate({46: marks[0], 44: marks[1]})
        return f'"{text}"' if separator in text else text

    runs = [IsoFlopRecord(tokens, loss, 6.0 * tokens * 250_000, 250_000, "a b")] * 2
    header, *rows = table(runs, separator, number).splitlines()
    lines = [case(header), rows[0], *([] if blank is None else [separator * blank]), rows[1], ""]
    assert read((title + "\n".join(lines)).replace("\n", newline), encoding=encoding) == runs


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("runs.json", json.dumps(ROWS, indent=2)),
        ("runs.JSON", json.dumps({"project": "x", "runs": ROWS})),
        ("runs.json", json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]})),
        ("runs.json", json.dumps([{"summary": row} for row in ROWS])),
        ("runs.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("runs", "\n".join(map(json.dumps, ROWS))),
        ("runs.tsv", table(RUNS, "\t")),
        ("runs.csv", CLEAN.replace("1234567000.0", "1.234567B").replace("202500000.0", "202.5M")),
        ("runs.csv", CLEAN.replace("\ntwo", "\nlabel,flops,params,tokens,loss\ntwo")),
    ],
)
def test_every_format_gives_the_same_runs(read, name, text):
    assert read(text, name) == RUNS


def test_a_wandb_export_of_levanter_runs(read):
    text = (
        '"Name","State","eval/paloma/c4_en/bpb","train/loss","parameter_count","throughput/total_gflops",'
        '"throughput/total_tokens"\n"d512","finished","1.25","3.5","100000000","1200000000","2000000000"\n'
    )
    expected = [IsoFlopRecord(2e9, 1.25, 1.2e18, 1e8, "runs", name="d512")]
    assert read(text, metric="eval/paloma/c4_en/bpb") == expected
    with pytest.raises(ScalingError, match=r"Choose the loss.*'train/loss'"):
        read(text)
    text += '"d640","crashed","2","5","100000000","600000","1000000"\n'
    with pytest.warns(ScalingWarning, match="unfinished, by column 'State': 1 'crashed'"):
        assert len(read(text, metric="train/loss")) == 1
    assert read(text, metric="eval/paloma/c4_en/bpb", where={"state": "finished"}) == expected


def test_a_mapping_names_any_other_columns(read):
    text = CLEAN.replace("label,flops,params,tokens,loss", "mix,C,N,D,ppl")
    assert read(text, metric="ppl", columns={"label": "mix", "flops": "C", "params": "N", "tokens": "D"}) == RUNS


def test_absent_flops_are_6nd_past_the_range_of_integers_and_it_says_so(read):
    with pytest.warns(ScalingWarning, match="FLOPs are absent for 1 of 1 runs.*6ND"):
        (run,) = read("params,tokens,loss\n70000000000,15000000000000,1.9\n")
    assert run.flops == 6.3e24


@pytest.mark.parametrize("cell", ["", "NaN", "inf", "#N/A", "-"])
def test_a_run_without_a_loss_is_kept_for_the_fit_to_list(read, cell):
    first, second = read(CLEAN.replace("3.125", cell))
    assert math.isnan(first.metric)
    assert second == RUNS[1]


def test_labels_stay_text(read):
    rows = [json.dumps(ROWS[0]).replace('"wiki"', label) for label in ("1.10", "1.1", '"NaN"', '"e\\u0301"')]
    assert [run.label for run in read("\n".join(rows), "runs.jsonl")] == ["1.10", "1.1", "NaN", "é"]


@pytest.mark.parametrize(
    ("text", "note", "runs"),
    [
        (CLEAN + "Source: our cluster\n", "Skipped 1 .*line 4", RUNS),
        (CLEAN + "Total,1.2e20,1.2e9,2.1e10,5.875\n", "Skipped 1 .*line 4", RUNS),
        (CLEAN.replace("loss", "val_loss"), "taken from column 'val_loss'", RUNS),
        (CLEAN.replace("two words", "Wiki"), "differ only in case", [RUNS[0], replace(RUNS[1], label="Wiki")]),
        ("flops,params,tokens,loss\n1.5e12,125,2e9,3\n", "125 param", [IsoFlopRecord(2e9, 3, 1.5e12, 125, "runs")]),
    ],
)
def test_what_is_assumed_or_suspect_is_said(read, text, note, runs):
    with pytest.warns(ScalingWarning, match=note):
        assert read(text) == runs


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" \n", {}, "is empty"),
        (CLEAN.splitlines()[0], {}, "holds no runs"),
        ("a,b,c\n1,2,3\n", {}, "no column for tokens or params.*'a', 'b', 'c'"),
        (CLEAN.replace("label", "loss"), {}, "2 columns are called 'loss'"),
        (CLEAN.replace("3.125", "about 3"), {}, "Line 2: 'about 3' in column 'loss'"),
        (CLEAN.replace("3.125", "3,125"), {}, "Line 2 has 6 cells"),
        (CLEAN.replace("wiki", '"wiki'), {}, "Line 2: a quotation mark"),
        (CLEAN.replace("wiki", ""), {}, "Line 2 has no 'label'"),
        ("params;tokens;loss\n1.234;2e9;3.5\n1,5;2e9;3.4\n2.5;2e9;3.3\n", {}, "Line 2: '1.234'.*two ways"),
        (CLEAN, {"metric": "los"}, "Did you mean 'loss'"),
        (CLEAN, {"columns": {"size": "params"}}, "'size' is not a field"),
        (CLEAN, {"where": {"label": "books"}}, "No run matches"),
        (CLEAN.replace("wiki", "café"), {"encoding": "cp1252"}, "not UTF-8"),
        ('{"loss": 3}\n{"loss": }', {"name": "runs.jsonl"}, "Line 2 is not valid JSON"),
        ("[1, 2]", {"name": "runs.json"}, "Run 1 is not a JSON object"),
        pytest.param("[" * 100_000, {"name": "runs.json"}, "nested too deeply", id="deep"),
        pytest.param("params,tokens,loss\n" + "1,2,3\n" * 50_001, {}, "limit of 50,000 rows", id="long"),
    ],
)
def test_a_bad_table_gets_a_message_that_names_the_cause(read, text, options, message):
    with pytest.raises(ScalingError, match=message):
        read(text, **options)


@pytest.mark.full
def test_a_file_that_is_absent_or_too_large_is_refused(tmp_path):
    with pytest.raises(ScalingError, match=r"runs\.csv: Cannot read"):
        read_runs(tmp_path / "runs.csv")
    with (tmp_path / "runs.csv").open("wb") as file:
        file.truncate(200_000_001)
    with pytest.raises(ScalingError, match="limit of 200 MB"):
        read_runs(tmp_path / "runs.csv")


@settings(max_examples=150)
@given(st.booleans(), st.integers(0, 150), st.integers(0, 9), st.text('",;\n\r\t .-e09{}[]:\0\ufeff²٣', max_size=4))
@pytest.mark.full
def test_a_damaged_file_gives_runs_or_a_message(read, as_json, start, cut, junk):
    text = json.dumps(ROWS) if as_json else CLEAN
    with contextlib.suppress(ScalingError), warnings.catch_warnings(action="ignore", category=ScalingWarning):
        assert read(text[:start] + junk + text[start + cut :], "runs")
