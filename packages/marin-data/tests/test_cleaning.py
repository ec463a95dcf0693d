"""Cleaning a corpus, and the caches that are built from the result."""

import datetime
import gzip
import json
import multiprocessing
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import combinations
from pathlib import Path

import pytest
from click.testing import CliRunner
from corpora import files_in, jsonl, save_tokenizer, texts_of, write
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_data import CleanConfig, DataError, TextSource, TokenizeConfig, clean, tokenize
from marin_data._cli import main
from test_leaks import CHINESE, prose

FILTER = b"def keep(text):\n    return 'junk' not in text\n"


def edited(text, edits, seed=0):
    words, draw = text.split(), random.Random(seed)
    for place in draw.sample(range(len(words)), edits):
        words[place] = f"edit{draw.random()}"
    return " ".join(words)


def similarity(one, other):
    one, other = ({tuple(words[i : i + 5]) for i in range(len(words) - 4)} for words in (one.split(), other.split()))
    return len(one & other) / len(one | other)


def records_in(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]


def config_of(folder, texts, share=0, **settings):
    return CleanConfig(
        TextSource([write(folder / "in.jsonl", texts)], validation_share=share), folder / "out", **settings
    )


def kept(folder, texts, **settings):
    clean(config_of(folder, texts, **settings))
    return [record["text"] for record in records_in(folder / "out")]


def cache_of(source, folder, tokenizer, **settings):
    return tokenize(TokenizeConfig(**asdict(source), cache_path=folder, tokenizer=tokenizer, **settings))


def mixed_texts():
    pages = [prose(number, 80) for number in range(30)]
    return [
        *pages,
        "junk mail",
        *pages[:4],
        *(edited(page, 1) for page in pages[3:9]),
        f"{prose(99)} {prose('item', 20)}",
    ]


def test_the_command_counts_each_reason_and_keeps_the_other_fields(tmp_path):
    records = [{"id": 2**70 + n, "text": text, "tags": ["\u2028", None]} for n, text in enumerate(mixed_texts())]
    corpus = write(tmp_path / "in.jsonl", "".join(json.dumps(record) + "\n" for record in records).encode())
    task = write(tmp_path / "task.jsonl", json.dumps({"question": prose("item", 20), "answer": 2}).encode())
    arguments = ["clean", str(corpus), "--output", str(tmp_path / "out"), "--dedup", "near"]
    arguments += ["--filter", f"{write(tmp_path / 'rules.py', FILTER)}:keep"]
    arguments += ["--against", str(write(tmp_path / "other.jsonl", ["no such text"])), str(task)]
    result = json.loads(CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False).stdout)
    assert (result["documents"], result["kept"]) == (42, 30)
    assert result["dropped"] == {"exact": 4, "near": 6, "filter": 1, "against": 1}
    assert records_in(tmp_path / "out") == records[:30]
    printed = CliRunner().invoke(main, arguments).stdout
    assert f"Dropped (near): in.jsonl:36\n  {records[35]['text'][:160]}…\nKept in its place: in.jsonl:4\n" in printed
    assert "Dropped (filter): in.jsonl:31\n  junk mail\n" in printed


def test_exact_means_the_same_bytes_and_near_ignores_case_and_whitespace(tmp_path):
    chinese = prose(1, 60, CHINESE).replace(" ", "")
    originals = ["one two", "one three", " ", chinese]
    copies = ["One\u00a0 two\n", "\n", f"{chinese[:100]}\n的{chinese[100:]}"]
    assert kept(tmp_path, originals + copies + originals, dedup="exact") == originals + copies
    assert kept(tmp_path, originals + copies + originals, dedup="near") == originals


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 6)), min_size=5, max_size=25))
def test_a_document_goes_only_for_a_similar_one_that_stays(tmp_path_factory, steps):
    texts = [prose(0, 200)]
    for seed, (parent, edits) in enumerate(steps):
        texts.append(edited(texts[parent % len(texts)], edits, seed))
    staying = kept(tmp_path_factory.mktemp("chain"), texts, dedup="near", shard_bytes=9000)
    assert all(any(similarity(text, other) >= 0.75 for other in staying) for text in texts)
    assert all(similarity(*pair) < 0.95 for pair in combinations(staying, 2))


def test_a_copy_does_not_go_for_a_document_that_the_filter_drops(tmp_path):
    texts = [f"{prose(1)} junk", prose(1)]
    assert kept(tmp_path, texts, dedup="near", keep=lambda text: "junk" not in text) == texts[1:]


def test_against_drops_items_and_excerpts_but_not_boilerplate(tmp_path):
    instruction, book = prose("instruction"), f"{prose('licence')} {prose('book', 2000)}"
    items = [f"{instruction} {prose(number, 30)}" for number in range(5)] + ["klkaajp mgddpja", "the end"]
    going = [f"{prose(7, 300)} {prose(2, 30).upper()}", "klkaajp  mgddpja\n", book[5000:6000]]
    staying = [f"{instruction} {prose(8, 30)}", f"{prose(9)} the end", f"{prose('licence')} {prose(10, 300)}"]
    against = {"task": items, "books": TextSource([write(tmp_path / "book.txt", book.encode())])}
    assert kept(tmp_path, going + staying, against=against) == staying


@pytest.mark.parametrize("name", ["choices.jsonl", "items.csv", "items.txt"])
def test_the_command_cleans_against_a_task_in_any_layout(tmp_path, name):
    questions = [prose(number, 16) for number in range(6)]
    lines = {
        "choices.jsonl": [json.dumps({"q": q, "choices": [prose(q + c, 6) for c in "abcd"]}) for q in questions],
        "items.csv": ["question,answer", *(f"{question},yes" for question in questions)],
        "items.txt": questions,
    }
    task, corpus = write(tmp_path / name, "\n".join(lines[name]).encode()), [f"{prose(7)} {questions[3]}", prose(8)]
    arguments = [write(tmp_path / "in.jsonl", corpus), "--against", task, "--output", tmp_path / "out"]
    CliRunner().invoke(main, ["clean", *map(str, arguments)], catch_exceptions=False)
    assert records_in(tmp_path / "out") == [{"text": corpus[1]}]


def test_shards_and_workers_do_not_change_the_result(tmp_path):
    config = config_of(tmp_path, mixed_texts(), 0.2, dedup="near", against={"task": [prose("item", 20)]})
    result, records = clean(config), records_in(tmp_path / "out")
    assert clean(small := replace(config, shard_bytes=5000)) == result
    files, fractions = files_in(tmp_path / "out"), []
    with ThreadPoolExecutor(3) as pool:
        assert clean(small, pool, fractions.append) == result
    assert files_in(tmp_path / "out") == files and records_in(tmp_path / "out") == records
    assert fractions == sorted(fractions) and fractions[-1] == 1
    clean(config)
    assert sorted(files_in(tmp_path / "out")) == [".origins/clean-000000", "clean-000000.jsonl"]


@pytest.mark.parametrize("has_paths", [False, True])
def test_held_out_documents_pass_through_and_decide_nothing(tmp_path, tokenizer, has_paths):
    texts = [
        f"{'junk' * (page % 4 == 0)} {edited(prose(page, 200), 1, copy)}" for page in range(12) for copy in range(3)
    ]
    texts += [prose(page) for page in range(20, 30)]
    config = config_of(tmp_path, texts, 0.4, dedup="near", keep=lambda text: "junk" not in text, shard_bytes=20000)
    if has_paths:
        config = replace(
            config, source=replace(config.source, validation_paths=write(tmp_path / "v.jsonl", texts[::2]))
        )
        write(tmp_path / "in.jsonl", texts[1::2])
    result = clean(config)
    raw, cleaned = (
        cache_of(config.source, tmp_path / "1", tokenizer),
        cache_of(config.cleaned_source, tmp_path / "2", tokenizer),
    )
    training, held_out = texts_of(raw), texts_of(raw, "validation")
    assert texts_of(cleaned, "validation") == held_out
    assert texts_of(cleaned) == kept(tmp_path / "alone", training, dedup="near", keep=config.keep)
    assert (result.documents, result.kept) == (len(training), cleaned.num_documents())
    staying = kept(tmp_path / "all", training + held_out, dedup="near", keep=config.keep)
    assert result.held_out_dropped == tuple(index for index, text in enumerate(held_out) if text not in staying)
    assert 0 < len(result.held_out_dropped) < len(held_out)


def test_a_cache_leads_to_the_original_file_and_line_even_after_two_cleanings(tmp_path, tokenizer):
    texts = mixed_texts()
    write(tmp_path / "in/a.jsonl", jsonl(texts[:20]).replace(b"\n", b"\n\n"))
    write(tmp_path / "in/b.jsonl.gz", gzip.compress(jsonl(texts[10:])))
    first = CleanConfig(
        TextSource([tmp_path / "in"], validation_share=0), tmp_path / "1", dedup="exact", shard_bytes=3000
    )
    second = CleanConfig(first.cleaned_source, tmp_path / "2", dedup="near", shard_bytes=2000)
    clean(first), clean(second)
    cache = cache_of(second.cleaned_source, tmp_path / "cache", tokenizer, shard_bytes=2500)
    lines = [texts.index(text) for text in texts_of(cache)]
    expected = [("a.jsonl", 2 * line + 1) if line < 20 else ("b.jsonl.gz", line - 9) for line in lines]
    assert [cache.origin(number) for number in range(32)] == expected

    edited_by_hand = write(tmp_path / "2/clean-000000.jsonl", ["new"])
    cache = cache_of(TextSource([edited_by_hand], validation_share=0), tmp_path / "edited", tokenizer)
    assert cache.origin(0) == ("clean-000000.jsonl", 1)


@pytest.mark.parametrize(
    ("name", "content", "parsing", "expected"),
    [
        ("a.csv", b"id;Text\n1;x\n2;x\n3;y\n", {}, [{"id": "1", "text": "x"}, {"id": "3", "text": "y"}]),
        ("a.txt", b"x\n\nx\n\ny\n", {"separator": "\n\n"}, [{"text": "x"}, {"text": "y"}]),
        ("a.json", b'["x", "x"]', {}, [{"text": "x"}]),
        ("a.jsonl", b'{"a": 1, "b": "x"}\n', {"template": "{a} {b}"}, [{"a": 1, "b": "x", "text": "1 x"}]),
        (
            "a.jsonl",
            b'{"p": [{"t": "x|y|x"}]}\n',
            {"text_key": "p.0.t", "separator": "|"},
            [{"p": [{"t": t}]} for t in "xy"],
        ),
        ("a.jsonl", b'{"text": "x", "b": "\\ud800"}\n{\n', {"skip_bad_records": True}, [{"text": "x", "b": "\ud800"}]),
    ],
)
def test_any_source_becomes_records_with_their_text(tmp_path, name, content, parsing, expected):
    clean(CleanConfig(TextSource([write(tmp_path / name, content)], **parsing), tmp_path / "out", dedup="exact"))
    assert records_in(tmp_path / "out") == expected


def test_parquet_values_that_json_lacks_become_strings(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"text": [b"x"], "day": [datetime.date(2020, 1, 2)], "blob": [b"\xff"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    clean(CleanConfig(TextSource([tmp_path / "a.parquet"]), tmp_path / "out"))
    assert records_in(tmp_path / "out") == [{"text": "x", "day": "2020-01-02", "blob": "/w=="}]


def interrupt_at(fraction):
    def progress(done):
        if done >= fraction:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("change", [None, "filter", "input"])
def test_an_interrupted_cleaning_resumes_unless_something_changed(tmp_path, change):
    counting = FILTER.replace(
        b"    return", b"    with open(__file__ + '.log', 'a') as log: log.write('.')\n    return"
    )
    rules, texts = write(tmp_path / "rules.py", counting), mixed_texts()
    config = config_of(tmp_path, texts, dedup="near", keep=f"{rules}:keep", shard_bytes=5000)
    with pytest.raises(KeyboardInterrupt):
        clean(config, progress=interrupt_at(0.4))
    (log := tmp_path / "rules.py.log").unlink()
    if change == "filter":
        write(rules, counting.replace(b"'junk'", repr(texts[0][:20]).encode()))
    if change == "input":
        write(tmp_path / "in.jsonl", texts[::-1])
    result = clean(config)
    assert (log.stat().st_size == len(texts)) == bool(change)
    assert result == clean(replace(config, output_path=tmp_path / "whole"))
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


def test_a_folder_that_is_half_written_cannot_be_tokenized(tmp_path, tokenizer):
    config = config_of(tmp_path, mixed_texts(), shard_bytes=5000)
    with pytest.raises(KeyboardInterrupt):
        clean(config, progress=interrupt_at(0.81))
    for path in ("out", "out/*.jsonl"):
        with pytest.raises(DataError, match="unfinished"):
            cache_of(TextSource([tmp_path / path]), tmp_path / "cache", tokenizer)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda text: None, r"in\.jsonl, line 1: the filter returned None"),
        (lambda text: text[1] == "a", r"in\.jsonl, line 1: the filter raised IndexError"),
        ("rules.py", "FILE.py:NAME"),
        ("absent.py:keep", "absent.py"),
        ("rules.py:kept", 'no function "kept"'),
        ("in.jsonl:keep", "no function"),
        ("broken.py:keep", "cannot be run: SyntaxError"),
    ],
)
def test_a_bad_filter_is_named_and_the_earlier_result_stays(tmp_path, monkeypatch, keep, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "rules.py", FILTER), write(tmp_path / "broken.py", b"def")
    kept(tmp_path, ["x"])
    with pytest.raises(DataError, match=message):
        kept(tmp_path, ["y"], keep=keep)
    assert records_in(tmp_path / "out") == [{"text": "x"}]


@pytest.mark.parametrize("name", ["mine.jsonl", "clean-000000.jsonl"])
def test_a_users_files_are_never_replaced(tmp_path, name):
    write(tmp_path / "out" / name, ["mine"])
    with pytest.raises(DataError, match=f"holds {name}, which cleaning did not write"):
        kept(tmp_path, ["x"])


def test_the_output_may_lie_inside_the_input_but_not_be_it(tmp_path):
    write(tmp_path / "in.jsonl", ["x", "x"])
    config = CleanConfig(TextSource([tmp_path]), tmp_path / "out", dedup="exact")
    assert clean(config) == clean(config)
    with pytest.raises(DataError, match="No input file"):
        clean(replace(config, source=config.cleaned_source))
    assert records_in(tmp_path / "out") == [{"text": "x"}]


@pytest.mark.full
def test_a_killed_cleaning_resumes_on_processes_that_lack_the_filters_file(tmp_path):
    kill = f"    if 'junk' in text and 'KILL' in os.environ: os.kill(os.getpid(), {signal.SIGKILL:d})\n    return"
    rules = write(tmp_path / "rules.py", b"import os\n" + FILTER.replace(b"    return", kill.encode()))
    config = config_of(tmp_path, mixed_texts(), dedup="near", keep=f"{rules}:keep", shard_bytes=2000)
    command = [sys.executable, "-c", "from marin_data._cli import main; main()", "clean", *config.source.train_paths]
    command += ["--output", config.output_path, "--dedup", "near", "--filter", config.keep, "--shard-bytes", "2000"]
    assert subprocess.run(command, env={"KILL": "1"}).returncode == -signal.SIGKILL
    whole = clean(replace(config, output_path=tmp_path / "whole"))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), rules.unlink, (True,)) as pool:
        assert clean(config, pool) == whole
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "CLEANING.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    save_tokenizer(tmp_path / "openai-community/gpt2")  # A path that exists is never looked up on the Hub.
    write(tmp_path / "web/0.jsonl", mixed_texts() + [prose(number) for number in range(100, 160)])
    write(tmp_path / "filters.py", FILTER), write(tmp_path / "quiz.jsonl", [prose("item", 20)])
    (command,) = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    assert CliRunner().invoke(main, command.split()[1:], catch_exceptions=False).exit_code == 0
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names := {})
    assert names["scored"].num_rows and names["cleaned"].dropped["near"]
