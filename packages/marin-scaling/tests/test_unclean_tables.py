"""Tables that are not one clean sweep, and the names and layouts that other tools write."""

import csv
import json
import math
import re
import shlex
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_scaling import ScalingError, read_runs
from sweeps import laws, sweep


def rows_of(runs):
    return [
        {"name": f"run{index}", "flops": run.flops, "params": run.params, "tokens": run.tokens, "loss": run.metric}
        for index, run in enumerate(runs)
    ]


ROWS = rows_of(sweep(noise=0.002))
SIZES = [pytest.approx((row["flops"], row["params"], row["tokens"], row["loss"])) for row in ROWS]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(rows, layout=None, **options):
        """Each run's numbers, and all the warnings."""
        path = folder / ("runs.json" if layout else "runs.csv")
        with path.open("w", newline="") as file:
            if layout:
                json.dump(layout(rows), file)
            else:
                writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
                writer.writeheader()
                writer.writerows(rows)
        with warnings.catch_warnings(record=True, action="always") as caught:
            runs = read_runs(path, **options)
        return [(r.flops, r.params, r.tokens, r.metric) for r in runs], " ".join(str(w.message) for w in caught)

    return read


def renamed(rows, **names):
    return [{names.get(name, name): cell for name, cell in row.items()} for row in rows]


def history(shares, step=None):
    return [
        row
        | {"flops": share * row["flops"], "tokens": share * row["tokens"], "loss": row["loss"] * share**-0.1}
        | ({step: round(share * row["tokens"] / 2**19)} if step else {})
        for share in shares
        for row in ROWS
    ]


@given(laws(), st.integers(0, 99), st.sampled_from([0, 0.002, 0.005]))
def test_a_clean_sweep_is_read_in_silence(read, law, seed, noise):
    rows = rows_of(sweep(law=law, noise=noise, seed=seed))
    extra = [{"host": f"node{i % 3}", "layers": round(math.log(row["params"]))} for i, row in enumerate(rows)]
    assert read(list(map(dict.__or__, rows, extra)))[1] == ""


@pytest.mark.parametrize("step", [None, "_step", "train/global_step", "Iteration"])
def test_a_history_gives_each_runs_last_row(read, step):
    runs, notes = read(history([0.25, 1, 0.75, 0.5], step))
    assert (runs, "is a training history" in notes) == (SIZES, True)


def test_a_history_whose_last_rows_have_no_validation_loss(read):
    unscored = [row | {"loss": ""} for row in history([1.01], "step")]
    assert read(history([0.5, 1], "step") + unscored)[0] == SIZES


def test_a_history_with_a_flag_on_the_last_rows(read):
    rows = [row | {"is_final": False} for row in history([0.3])] + [row | {"is_final": True} for row in ROWS]
    assert read(rows)[0] == SIZES


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        (renamed(history([0.25, 0.5, 0.75, 1], "step"), name="job"), "looks like a training history.*--column name="),
        (renamed(history([i / 8 for i in range(1, 9)]), name="job"), "looks like a training history"),
        (history([0.25, 1]), "Names repeat in column 'name'"),
    ],
)
def test_a_table_that_may_be_a_history_is_read_whole_and_said(read, rows, advice):
    runs, notes = read(rows)
    assert len(runs) == len(rows)
    assert re.search(advice, notes)


@pytest.mark.parametrize(
    ("column", "values", "shift"),
    [("dataset", ("c4", "the pile"), 1), ("weight_decay", (0, 0.1), 1), ("arch", "ab", 1.3)],
)
def test_pooled_experiments_name_their_column_and_the_advice_works(read, column, values, shift):
    other = rows_of(sweep(sizes=[shift * size for size in (0.3, 0.55, 1.05, 1.8, 3.3)], noise=0.002, seed=1))
    rows = [row | {column: values[0]} for row in ROWS]
    rows += [row | {column: values[1], "name": row["name"] + "b", "loss": 1.03 * row["loss"]} for row in other]
    notes = read(rows)[1]
    assert f"Column {column!r}" in notes
    where = shlex.split(notes.partition("--where ")[2].partition(";")[0])[0].split("=")
    assert read(rows, where=dict([where])) == (SIZES, "")


def test_a_tuning_grid_is_not_taken_for_pooled_experiments(read):
    rows = [
        row | {"name": "", "peak_lr": rate, "loss": row["loss"] + 20 * rate} for row in ROWS for rate in (1e-3, 4e-3)
    ]
    assert "'peak_lr', so this is a tuning grid" in read(rows)[1]


def test_flops_that_are_not_training_compute_are_refused_and_the_advice_works(read):
    rows = [row | {"flops": 6 * row["params"]} for row in ROWS]
    with pytest.raises(ScalingError, match="not each run's training compute"):
        read(rows)
    assert read(rows, columns={"flops": ""})[0] == SIZES


def test_pooled_experiments_without_a_column_are_noticed(read):
    rows = ROWS + [row | {"name": row["name"] + "b", "loss": 1.1 * row["loss"]} for row in ROWS]
    assert "same size and tokens have losses about 10% apart" in read(rows)[1]


@pytest.mark.parametrize("rival", ["val_loss", "eval/loss", "Validation Loss", "test_bpb", "val_ppl"])
def test_a_second_loss_is_named_unless_one_was_chosen(read, rival):
    rows = [row | {rival: 1.02 * row["loss"], "z_loss": 0.01} for row in ROWS]
    assert f"from column 'loss', not from {rival!r}." in read(rows)[1]
    assert read(rows, metric="loss") == (SIZES, "")


@pytest.mark.parametrize("index", [0, 7, 12, 24])
@pytest.mark.parametrize(
    ("column", "factor"),
    [("tokens", 0.4), ("tokens", 2), ("params", 0.1), ("params", 1.6), ("flops", 1 / 3), ("flops", 8), ("loss", 0.85)],
)
def test_a_row_that_disagrees_is_the_only_one_named(read, index, column, factor):
    rows = [row | {column: row[column] * factor} if row is ROWS[index] else row for row in ROWS]
    notes = read(rows)[1]
    assert (notes.startswith(f"Line {index + 2} (run{index}): "), notes.count("Check the row")) == (True, 1)


@pytest.mark.parametrize(
    ("names", "units"),
    [
        (("total_training_flops", "params_total", "tokens_trained"), (1, 1, 1)),
        (("Training FLOP", "Model Size", "Training Tokens"), (1, 1, 1)),
        (("throughput/total_training_Gflops", "numParams", "throughput/total_tokens"), (1e9, 1, 1)),
        (("train/total_flos", "model/num_parameters", "train/num_input_tokens_seen"), (1, 1, 1)),
        (("Compute (PF-days)", "Params (M)", "Tokens [billions]"), (8.64e19, 1e6, 1e9)),
        (("FLOPs (x1e18)", "non_embedding_params", "consumed_train_tokens"), (1e18, 1, 1)),
        (("training_flops", "N", "tokens"), (1, 1, 1)),
        (("C", "N", "D"), (1, 1, 1)),
    ],
)
def test_other_tools_names_and_units(read, names, units):
    # Off 6ND, so that a column that is not read cannot be made up from the other two.
    true = [row | {"flops": 1.25 * row["flops"]} for row in ROWS]
    rows = [
        {name: row[field] / unit for field, name, unit in zip(("flops", "params", "tokens"), names, units, strict=True)}
        | {"loss": row["loss"], "tokens_per_second": 4e5, "throughput/tflops": 300}
        for row in true
    ]
    assert read(rows)[0] == [pytest.approx(tuple(row.values())[1:]) for row in true]


@pytest.mark.parametrize(
    "layout",
    [
        lambda rows: {name: {str(i): row[name] for i, row in enumerate(rows)} for name in rows[0]},
        lambda rows: {str(i): row for i, row in enumerate(rows)},
        lambda rows: {"columns": list(rows[0]), "index": list(range(len(rows))), "data": [[*r.values()] for r in rows]},
        lambda rows: {"schema": {"fields": [{"name": name} for name in rows[0]]}, "data": rows},
        lambda rows: [list(rows[0]), *(list(row.values()) for row in rows)],
        lambda rows: {"runs": {row["name"]: {"config": {"params": row["params"]}, "summary": row} for row in rows}},
        lambda rows: {"version": 2, "results": {row["name"]: row for row in rows}},
    ],
)
def test_the_json_that_pandas_and_scripts_write(read, layout):
    assert read(ROWS, layout)[0] == SIZES


@pytest.mark.parametrize("size", [768, "small"])
def test_a_vague_column_that_is_no_count_of_parameters_is_not_read(read, size):
    assert read([row | {"size": size} for row in renamed(ROWS, params="x")])[0] == SIZES


def test_a_suffix_after_an_ambiguous_separator_is_refused(read):
    with pytest.raises(ScalingError, match=r"'1.223B' in column 'tokens' can be read two ways"):
        read([{"params": "125M", "tokens": "1.223B", "loss": "3,589"}])


def test_advice_names_the_field_that_is_missing(read):
    with pytest.raises(ScalingError, match="--column tokens=NAME or --column flops=NAME"):
        read([{"weights": 1e8, "work": 1e18, "loss": 3}], columns={"params": "weights"})
