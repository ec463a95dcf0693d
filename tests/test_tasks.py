"""Reading tasks in their usual layouts, and scoring a model on them."""

import csv
import gzip
import hashlib
import json
import math
import shutil
import zlib

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st

from experiments.cli import main
from experiments.errors import LadderError
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.runs.saved_model import find_model, start_of_text
from experiments.tasks import Item, Task, TaskFile, TooLong, read_task
from experiments.tasks.lengths import encode_items
from experiments.tasks.scoring import Scored, summarize

SKY = Item("Question: What colour is the sky?\nAnswer:", ("green", "blue"), 1)
LETTERED = Item("2 + 2 =\nA. 1\nB. 3\nC. 4\nD. 2\nAnswer:", ("A", "B", "C", "D"), 2)
ABOUT_SUMS = "The following are multiple choice questions (with answers) about simple sums.\n\n"
ARC = {"question": "What colour is the sky?", "choices": {"text": ["green", "blue"], "label": ["A", "B"]}}
PIQA = {"goal": "What colour is the sky?", "sol1": "green", "sol2": "blue"}
OWN = {"context": "It is", "choices": ["x", "y"], "answer": 0}


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("row", "item"),
    [
        ({"Context": "It is", "choices": ["x", "y"], "answer": "B"}, Item("It is", ("x", "y"), 1)),
        ({"context": "It is", "choices": ["x", "y"], "gold": "y"}, Item("It is", ("x", "y"), 1)),
        ({"context": "It is", "continuation": " late"}, Item("It is", (" late",), 0)),
        ({"query": "It is", "choices": ["x", "y"], "gold": 1}, Item("It is", ("x", "y"), 1)),
        ({"context": "It is", "continuation": "late", "category": "time"}, Item("It is", ("late",), 0)),
        (
            {"context_options": ["Ann", "Bo"], "continuation": "won.", "gold": 1},
            Item("", ("won.", "won."), 1, beginnings=("Ann", "Bo")),
        ),
        ({"context": "It is", "choices": ["x", None, " ", "y"], "answer": 3}, Item("It is", ("x", "y"), 1)),
        ({"question": "2 + 2 =", "A": 1, "B": None, "C": 3, "D": 4, "E": 2, "F": "", "answer": "D"}, LETTERED),
        ({"text": "It is late"}, Item("It is", ("late",), 0)),
        ({**ARC, "id": "q1", "answerKey": "B"}, SKY),
        ({**ARC, "choices": {"text": ["green", "blue"], "label": ["1", "2"]}, "answerKey": "2"}, SKY),
        (
            {
                "question": {
                    "stem": "What colour is the sky?",
                    "choices": [{"text": "green", "label": "A"}, {"text": "blue", "label": "B"}],
                },
                "answerKey": "B",
            },
            SKY,
        ),
        ({**PIQA, "label": 1}, SKY),
        ({"question": "2 + 2 = ", "choices": ["1", "3", "4", "2"], "answer": 2}, LETTERED),
        ({"input": "2 + 2 =", "A": 1, "B": 3, "C": 4, "D": 2, "target": "C"}, LETTERED),
        (
            {
                "activity_label": "Tea",
                "ctx_a": "[header] How to brew [title] Boil water.",
                "ctx_b": "then you",
                "endings": ["[step] pour it.", "sing."],
                "label": "0",
            },
            Item("Tea: How to brew. Boil water. Then you", (" pour it.", "sing."), 0),
        ),
    ],
)
def test_a_layout_gives_the_prompt_of_lm_eval(tmp_path, row, item, caplog):
    assert read_task(Task(write(tmp_path / "task.jsonl", row))) == [item]
    assert not caplog.records


@pytest.mark.parametrize(
    "text",
    [
        "2 + 2 =,1,3,4,2,C\n",
        "\ufeff2 + 2 =;1;3;4;2;c\r\n\r\n",
        "2 + 2 =, 1, 3, 4, 2, C\n",
        "My sums\n\nAnswer\tQuestion\tA\tB\tC\tD\nC\t2 + 2 =\t1\t3\t4\t2\n",
        'question,choices,answer\n2 + 2 =,"[1, 3, 4, 2]",2.0\n',
        "question,choices,answer\n2 + 2 =,\"['1', '3', '4', '2']\",C\n",
        "question,choices,answer\n2 + 2 =,['1' '3' '4' '2'],C\n",
        "question,A,B,C,D,E,answer\n2 + 2 =,1,3,4,2,,C\n",
    ],
)
def test_mmlu_is_read_from_a_table_whose_name_gives_the_subject(tmp_path, text):
    (tmp_path / "simple_sums_test.csv").write_bytes(text.encode())
    (item,) = read_task(Task(str(tmp_path)))
    assert (item.prompt, item.choices, item.answer) == (ABOUT_SUMS + LETTERED.context, LETTERED.choices, 2)


@pytest.mark.parametrize(
    ("row", "settings", "item"),
    [
        (
            {"passage": "{Rain}.", "question": "Wet?", "options": ["x", "y"], "label": "B", "answer": None},
            {"template": "{{{Passage}}}\n{question}"},
            Item("{{Rain}.}\nWet?", ("x", "y"), 1),
        ),
        (
            {"question": "Wet", "answer": True},
            {"template": "{question}?", "choices": ["no", "yes"], "labels": ["false", "true"]},
            Item("Wet?", ("no", "yes"), 1),
        ),
        (
            {"q": "2 + 2 =", "w": 1, "x": 3, "y": 4, "z": 2, "right": 3},
            {
                "template": "{q}\n{lettered_choices}\nAnswer:",
                "choices": ["{w}", "{x}", "{y}", "{z}"],
                "answer": "{right}",
                "labels": ["1", "2", "3", "4"],
            },
            LETTERED,
        ),
        ({"in": "List:", "out": "[1]"}, {"template": "{in}", "continuation": "{out}"}, Item("List:", ("[1]",), 0)),
        ({**PIQA, "label": 1, "meta": {"by": "me"}}, {"ignore": "Meta"}, SKY),
        ({**PIQA, "right": 1}, {"answer": "{right}"}, SKY),
    ],
)
def test_settings_say_what_a_refused_row_means(tmp_path, row, settings, item):
    path = write(tmp_path / "task.jsonl", row)
    with pytest.raises(LadderError, match="`template`"):
        read_task(Task(path))
    assert read_task(TaskFile(path=path, **settings).task()) == [item]


def test_a_template_cannot_show_the_answer(tmp_path):
    with pytest.raises(LadderError, match="its own answer"):
        read_task(Task(write(tmp_path / "task.jsonl", OWN), template="{context} {answer}"))


def test_quotation_marks_in_a_plain_tsv_are_text(tmp_path):
    contexts = ['"Wait at the', '"Go", she', 'It is 12" in']
    (tmp_path / "task.tsv").write_text("context\tcontinuation\n" + "".join(f"{each}\tx\n" for each in contexts))
    assert [item.context for item in read_task(Task(str(tmp_path / "task.tsv")))] == contexts


def test_a_benchmarks_choice_always_gets_a_space_and_an_own_one_only_if_it_lacks_one(tmp_path):
    rows = {**PIQA, "sol1": " green", "label": 0}, {**OWN, "choices": [" x", "y"]}
    items = read_task(Task(write(tmp_path / "task.jsonl", *rows)))
    assert [item.continuation(n) for item in items for n in (0, 1)] == ["  green", " blue", " x", " y"]


def test_cloze_asks_for_the_text_of_the_answer(tmp_path):
    row = {"question": "What colour is the sky?", "choices": ["green", "blue"], "answer": 1}
    assert read_task(Task(write(tmp_path / "task.jsonl", row), cloze=True)) == [SKY]


def test_piqa_takes_its_answers_from_the_file_beside_it(tmp_path):
    (tmp_path / "valid-labels.lst").write_text("1\n")
    assert read_task(Task(write(tmp_path / "valid.jsonl", PIQA))) == [SKY]


@pytest.mark.full
def test_every_container_gives_the_same_items(tmp_path, caplog):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{**ARC, "answerKey": "B"}] * 2
    table = pyarrow.Table.from_pylist(rows)
    parquet.write_table(table, tmp_path / "a.parquet")
    with pyarrow.ipc.new_stream(str(tmp_path / "b.arrow"), table.schema) as stream:
        stream.write_table(table)
    (tmp_path / "c.json.gz").write_bytes(gzip.compress(json.dumps(rows, indent=2).encode()))
    (tmp_path / "state.json").write_text("{}")
    (tmp_path / "notes.txt").write_text("Mine.")
    assert read_task(Task(str(tmp_path))) == [SKY] * 6
    assert [record.getMessage() for record in caplog.records] == [f"{tmp_path}: ignoring the files 'notes.txt'."]


TEXTS = st.text(st.sampled_from('ab1 ,;"\t\né'), min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(TEXTS, st.lists(TEXTS, min_size=4, max_size=4), st.integers(0, 3)), min_size=1, max_size=4))
def test_a_table_and_json_lines_give_the_same_items(tmp_path_factory, questions):
    folder = tmp_path_factory.mktemp("tasks")
    with (folder / "task.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [[question, *choices, "ABCD"[answer]] for question, choices, answer in questions]
        csv.writer(file).writerows([["question", *"ABCD", "answer"], *rows])
    lines = [dict(zip(["question", "choices", "answer"], each, strict=True)) for each in questions]
    assert read_task(Task(str(folder / "task.csv"))) == read_task(Task(write(folder / "task.jsonl", *lines)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({**OWN, "answer": 2}, "the answer 2 is none of its choices"),
        ({**OWN, "answer": True}, "the answer True is none of its choices"),
        ({**OWN, "choices": ["1", "0"], "answer": "1"}, "could be a choice's text or another's place"),
        ({**OWN, "label": 1}, "name different choices"),
        ({**OWN, "choices": [" ", "y"]}, "the right answer is empty"),
        ({**OWN, "question": "Why?"}, "the key 'question' could change the item.*`ignore`"),
        ({**OWN, "choices": ["x", ""]}, "all its choices but one are blank"),
        ({**OWN, "choices": "", "answer": "B"}, "must be a list"),
        ({"context": "It is", "answer": 1}, 'no "choices" for the answer'),
        ({"context": "It is", "continuation": ""}, "the right answer is empty"),
        ({**OWN, "choices": "['x' ... 'y']"}, "must be a list"),
        ({**OWN, "query": "Why?"}, 'both "context" and "query"'),
        ({**ARC, "choices": {**ARC["choices"], "hint": ["a", "b"]}, "answerKey": "A"}, "the key 'choices.hint'"),
        ({"passage": "Rain.", "question": "Wet?", "options": ["x", "y"], "label": "A"}, "the key 'passage'"),
        ({"question": " ", "choices": ["x", "y"], "answer": 0}, "the question is empty"),
        ({**PIQA, "label": -1}, "A test split often hides them"),
        ({"prompt": "It is"}, "no layout has the keys.*`template`"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(LadderError, match=rf"task\.jsonl, line 2: .*{message}"):
        read_task(Task(write(tmp_path / "task.jsonl", OWN, row)))


def test_a_folder_of_several_splits_is_refused(tmp_path):
    write(tmp_path / "train.jsonl", OWN), write(tmp_path / "test.jsonl", OWN)
    with pytest.raises(LadderError, match="several splits"):
        read_task(Task(str(tmp_path)))


@given(st.integers(1, 4), st.integers(0, 99))
def test_an_item_has_as_many_examples_as_were_asked_and_is_never_among_them(tmp_path_factory, shots, seed):
    rows = [{"context": f"{n} is", "continuation": f"n{n}"} for n in range(5)] * 2
    items = read_task(Task(write(tmp_path_factory.mktemp("tasks") / "task.jsonl", *rows), shots=shots, seed=seed))
    for item, row in zip(items, rows, strict=True):
        *examples, context = item.context.split("\n\n")
        others = {f"{other['context']} {other['continuation']}" for other in rows if other != row}
        assert (context, len(set(examples))) == (row["context"], shots)
        assert set(examples) <= others


@given(st.integers(0, 99))
def test_no_example_gives_an_items_answer_away(tmp_path_factory, seed):
    metal = [("Which is a metal?", "tin oak"), ("Which is a metal?", "hay oak tin"), ("which is a  metal", "elm tin")]
    rows = [
        {"question": question, "choices": choices.split(), "answer": "tin", "subject": "things"}
        for question, choices in [*metal, ("Which rusts least?", "tin oak"), ("Which melts?", "tin oak")]
    ]
    items = read_task(Task(write(tmp_path_factory.mktemp("tasks") / "task.jsonl", *rows), shots=2, seed=seed))
    assert [(item.prompt.count("metal"), item.prompt.count("Answer:")) for item in items[:3]] == [(1, 3)] * 3
    assert items[0].own_text == "Which is a metal? tin"


def test_an_edit_to_a_task_changes_its_digest_and_a_move_does_not(tmp_path):
    first, moved = (Task(write(tmp_path / name, OWN)).pinned for name in ("a.jsonl", "b.jsonl"))
    assert first.digest == hashlib.sha256(b'["It is", ["x", "y"], 0, false]').hexdigest()  # As in every release.
    assert first.digest == moved.digest != Task(write(tmp_path / "a.jsonl", {**OWN, "answer": 1})).pinned.digest
    with pytest.raises(LadderError, match="changed while it was being scored"):
        read_task(first)


def test_a_long_context_is_cut_from_the_left_and_a_long_choice_is_left_out(tmp_path):
    write_byte_tokenizer(ByteTokenizer(str(tmp_path)))
    items = [Item("abc", ("d",), 0, origin="fits"), Item("abcd", ("e",), 0, origin="cut"), Item("a", ("bcde",), 0)]
    (fits, cut), too_long = encode_items(str(tmp_path), items, max_length=4)
    assert (too_long.cut, too_long.first_cut, too_long.left_out) == (1, ("cut",), 1)
    assert (len(cut.requests[0].context), len(cut.requests[0].continuation)) == (3, 2)
    assert list(cut.requests[0].context[:2]) == list(fits.requests[0].context[1:])


def test_a_note_on_long_items_names_each_file_once():
    first = ("/a/b, c/arc.jsonl, line 3", "/a/b, c/arc.jsonl, line 8", "s3://d/more.parquet, row 1")
    (note,) = TooLong(16, 9, 0, first, ()).notes()
    assert note.endswith(": 9 items (arc.jsonl, lines 3, 8; more.parquet, row 1, …).")


@pytest.fixture(scope="module")
def merging_tokenizer(tmp_path_factory):
    """Its tokens span the join of a context and a choice."""
    folder, merges = tmp_path_factory.mktemp("tokenizer"), [(".", "\n"), (".\n", "\n"), ("a", " "), ("a ", "b")]
    vocabulary = {token: id_ for id_, token in enumerate([*"ab. \n", *map("".join, merges), "<s>"])}
    spec = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}}
    spec["model"] = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return str(folder), list(vocabulary)


AT_THE_JOIN = st.text(st.sampled_from("ab. \n"), max_size=4)


@given(AT_THE_JOIN, st.lists(AT_THE_JOIN.filter(str.strip), min_size=1, max_size=3))
@example("b.\n", ["a"])
@example("ba", ["b", "a"])
def test_the_model_reads_exactly_the_items_text(merging_tokenizer, context, choices):
    (folder, tokens), item = merging_tokenizer, Item(context, tuple(choices), 0)
    (encoded,), _ = encode_items(folder, [item], max_length=99, prefix=[tokens.index("<s>")])
    assert len({tuple(request.context) for request in encoded.requests}) == 1
    for choice, (read, scored, scored_text) in enumerate(encoded.requests):
        assert "".join(tokens[id_] for id_ in [*read, *scored]) == f"<s>{context}{item.continuation(choice)}"
        assert "".join(tokens[id_] for id_ in scored) == scored_text
        assert scored_text.endswith(item.continuation(choice))


def test_a_copy_of_the_right_choice_is_right(tmp_path):
    rows = {**OWN, "choices": ["x", "y", "x"], "answer": 2}, {"question": "Q", "choices": ["x", "y", "x"], "answer": 2}
    items = read_task(Task(write(tmp_path / "task.jsonl", *rows)))
    score = summarize([Scored(item, [-1.0, -2.0, -1.0], False, 2) for item in items], TooLong(9, 0, 0, (), ()))
    assert (score.accuracy, score.chance) == (1, pytest.approx(2 / 3))


def evaluate(*arguments):
    return CliRunner().invoke(main, ["eval", *map(str, arguments)])


@pytest.fixture
def run(undisturbed):
    return undisturbed.outcome["target"]["runs"][0]


def test_eval_scores_a_run_as_its_forward_pass_does(run, tmp_path):
    from jax.nn import log_softmax
    from marin_data import TextEncoder

    rows = [{"context": "in th", "choices": ["e", "qz", "é"], "answer": answer} for answer in (0, 2)]
    task = write(tmp_path / "words.jsonl", *rows, {"context": "a", "continuation": "b" * 16})
    result = evaluate(run, task, "--json", "--samples", tmp_path / "samples.jsonl")
    assert "longer than the 16 tokens that the model reads: 1 item (words.jsonl, line 3)" in result.stderr

    model, expected = find_model(run).finished_weights().load(), []
    for ids in TextEncoder(f"{run}/tokenizer").encode(["in th e", "in th qz", "in th é"]):
        scores = np.asarray(log_softmax(model(np.resize(ids, (1, 8)))[0]))
        expected.append(sum(float(scores[place - 1, ids[place]]) for place in range(5, len(ids))))
    first, _ = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    assert first["log_likelihoods"] == pytest.approx(expected, abs=1e-4)
    score = json.loads(result.stdout)["words"]
    assert (score["items"], score["accuracy"], score["too_long"]["left_out"]) == (2, 0.5, 1)
    assert score["bits_per_byte"] == pytest.approx(-(expected[0] + expected[2]) / math.log(2) / 5, rel=1e-4)


def test_eval_takes_a_layout_from_its_flags_and_scores_an_ending_after_each_context(run, tmp_path):
    def scores(name, row, *flags):
        evaluate(run, write(tmp_path / f"{name}.jsonl", row), "--samples", tmp_path / name, *flags)
        return json.loads((tmp_path / name).read_text())["log_likelihoods"]

    flags = "--template", r"{a}\n{b}", "--continuation", "{c}", "--ignore", "d"
    first = scores("first", {"a": "in", "b": "th", "c": "e", "d": "x"}, *flags)
    second = scores("second", {"context": "on\nth", "continuation": "e"})
    both = scores("both", {"context_options": ["in\nth", "on\nth"], "continuation": "e", "gold": 0})
    assert first != second
    assert both == pytest.approx(first + second, abs=1e-5)


def test_an_export_is_scored_like_its_run_and_starts_as_its_tokenizer_says(undisturbed, run, tmp_path):
    from marin_train import save_hf

    saved, task = find_model(run).finished_weights(), write(tmp_path / "task.jsonl", OWN)
    save_hf(saved.load(), tmp_path / "export", tokenizer=saved.tokenizer)
    export = find_model(str(tmp_path / "export"))
    assert export.info.parameter_count == find_model(run).info.parameter_count == saved.load().config.parameter_count
    assert evaluate(export.folder, task).stdout == evaluate(run, task).stdout != ""
    assert evaluate(undisturbed.file, task).stdout == evaluate(run, task).stdout

    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [],
        "special_tokens": {"start": {"id": "start", "ids": [257], "tokens": ["<|begin_of_text|>"]}},
    }
    file = tmp_path / "export/tokenizer.json"
    as_llama_3 = {"post_processor": {"type": "Sequence", "processors": [template]}}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | as_llama_3))
    (tmp_path / "export/marin_train_export.json").unlink()  # Its checksums would refuse the edit.
    assert start_of_text(export.finished_weights()) == [257]
    assert evaluate(export.folder, task).stdout not in (evaluate(run, task).stdout, "")


def test_eval_refuses_a_run_that_did_not_finish_and_a_file_that_exists(run, tmp_path):
    task = write(tmp_path / "task.jsonl", OWN)
    assert "--samples needs a new file" in evaluate(run, task, "--samples", task).stderr
    for file in shutil.copytree(run, tmp_path / "run").glob("checkpoints/final-*/checkpoint*.json"):
        manifest = json.loads(file.read_bytes()) | {"step": 1}
        del manifest["crc32"]
        crc32 = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
        file.write_text(json.dumps(manifest | {"crc32": crc32}))
    assert "has not finished" in evaluate(tmp_path / "run", task).stderr
