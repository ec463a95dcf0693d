"""The `marin-data` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from corpora import build, files_in, numbered, write
from marin_data import TokenizedCache, lm_mixture_data_config
from marin_data._cli import main


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def test_tokenize_describe_and_verify(tmp_path, tokenizer):
    corpus, cache = write(tmp_path / "a.jsonl", ["one", "", "zwö"]), tmp_path / "cache"
    built = run("tokenize", corpus, "--cache", cache, "--tokenizer", tokenizer, "--validation-share", 0, "--json")
    facts = json.loads(built.output)
    assert facts["splits"]["train"] == {"documents": 2, "tokens": 9, "bytes": 7}
    assert facts == json.loads(run("describe", cache, "--json").output)
    assert "skipped: 0 bad, 1 empty" in run("describe", cache).output
    assert "is intact: 9 tokens" in run("verify", cache).output
    write(cache / "shards/000000/train/tokens/c/0", b"junk")
    assert run("verify", cache).exit_code == 1


@pytest.mark.full
def test_the_installed_command_builds_the_same_cache_with_workers(tmp_path):
    cache = build(tmp_path, numbered("a", 50), shard_bytes=500)
    options = ["--tokenizer", "tokenizer", "--validation-share", "0", "--shard-bytes", "500", "--workers", "2"]
    command = [Path(sys.executable).with_name("marin-data"), "tokenize", "*.jsonl", "--cache", "other", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    assert files_in(tmp_path / "other") == files_in(Path(cache.path))


def test_mixture_and_row_agree_with_the_library(caches):
    sources = ["--source", "wiki", caches["wiki"].path, 7, "--source", "code", caches["code"].path, 3]
    options = [*sources, "--stage", 50, "code", 1, "--seq-len", 32]
    components = {name: caches[name] for name in ("wiki", "code")}
    config = lm_mixture_data_config(components, {"wiki": 7, "code": 3}, schedule={50: {"code": 1}})
    plan = json.loads(run("mixture", *options, "--rows", 100, "--json").output)
    assert plan["seed"] == config.seed
    assert [(source["name"], source["tokens"]) for source in plan["sources"]] == [("code", 65 * 32), ("wiki", 35 * 32)]
    assert run("mixture", *options, "--rows", 100).output.splitlines()[1].split()[:3] == ["code", "65.000%", "2,080"]
    segments = config.open(32).trace(7)
    assert json.loads(run("row", 7, *options, "--json").output) == [vars(segment) for segment in segments]
    assert f"corpus.jsonl, line {segments[0].line}\n{segments[0].text}\n" in run("row", 7, *options).output


def test_a_hub_data_set_is_fetched_given_a_tokenizer_and_shown(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    rows = [f"t{number % 30},{text}" for number, text in enumerate(numbered("a", 30) * 2 + ["z" * 99] * 15)]
    commit = hub.publish("lab/web", {"train.csv": "\n".join(["title,body", *rows]).encode()})
    assert commit in run("fetch", "lab/web", "--output", "web", "--max-bytes", "2e9").output
    source = ["web", "--template", r"{title}\n{body}", "--validation-share", 0]
    learnt = json.loads(run("learn-tokenizer", *source, "--vocab-size", 280, "--output", "bpe", "--json").stdout)
    assert learnt["vocab_size"] == 280
    shown = json.loads(run("show", *source, "--tokenizer", "bpe", "--seq-len", 64, "--rows", 2, "--json").stdout)
    run("tokenize", *source, "--tokenizer", "bpe", "--cache", "cache")
    assert shown == json.loads(run("show", "cache", "--seq-len", 64, "--rows", 2, "--json").stdout)
    lengths, sizes = sorted(map(len, TokenizedCache("cache").documents())), shown["splits"]["train"]
    assert [shown["lengths"][percentile] for percentile in ("0", "50", "100")] == [lengths[n] for n in (0, 37, 74)]
    assert shown["duplicate_share"] == pytest.approx(30 / 75)
    assert learnt["bytes_per_token"]["text"] == pytest.approx(sizes["bytes"] / (sizes["tokens"] - 75))
    whole = "".join(row.replace(",", "\n") + "<|end_of_text|>" for row in rows)
    assert [row.strip("\ufffd") in whole for row in shown["rows"]] == [True, True]
    assert "exact duplicates: 40.00%" in run("show", "cache").output


def test_a_rows_control_characters_do_not_reach_the_terminal(tmp_path):
    cache = build(tmp_path, ["\x1b]0;x\x07\u009b"])
    assert "\\x1b]0;x\\x07\\x9b" in run("row", 0, "--source", "a", cache.path, 1, "--seq-len", 9).output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tokenize *.nothing --cache out --tokenizer TOKENIZER", "No input file matches"),
        ("tokenize bad.jsonl --cache out --tokenizer TOKENIZER", "bad.jsonl, line 1"),
        ("tokenize bad.jsonl --cache bad.jsonl --tokenizer TOKENIZER", "Cannot use"),
        ("tokenize bad.jsonl --cache out --tokenizer ./none", "There is no tokenizer.json"),
        ("tokenize mixed.jsonl --cache out --tokenizer TOKENIZER", "set --skip-bad-records"),
        ("show bad.jsonl", "give --tokenizer"),
        ("show CACHE --text-key body", "as it was built"),
        ("learn-tokenizer bad.jsonl --vocab-size 256 --output out", "from 267"),
        ("describe nowhere", "There is no token cache"),
        ("verify bad.jsonl", "Cannot use"),
        ("mixture --source a CACHE -1 --seq-len 8 --rows 9", 'The weight of "a" is -1.0'),
        ("mixture --source a CACHE 1 --source a CACHE 1 --seq-len 8 --rows 9", "two weights"),
        ("mixture --source a CACHE 1 --seq-len 8 --rows 9999 --max-epochs 1", "would be read"),
        ("row 0 --source a CACHE 1 --seq-len 0", "seq_len must be"),
    ],
)
def test_a_mistake_is_one_message(tmp_path, monkeypatch, tokenizer, caches, arguments, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "bad.jsonl", b"oops")
    write(tmp_path / "mixed.jsonl", b'oops\n{"text": "a"}')
    places = {"TOKENIZER": tokenizer, "CACHE": caches["code"].path}
    result = run(*(places.get(word, word) for word in arguments.split()))
    assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
    assert message in result.output
