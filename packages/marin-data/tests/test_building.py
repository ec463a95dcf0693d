"""Builds that run in parallel, die and resume, and the caches that they leave."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from corpora import EOS, build, byte_spec, files_in, ids_of, numbered, save_tokenizer, texts_of, write
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_data import DataError, TokenizeConfig, TokenizedCache, tokenize
from marin_data._build import shard
from marin_data._cache import arrays
from marin_data._storage import Folder

TEXTS = numbered("a", 120)


@pytest.fixture(scope="module")
def config(tmp_path_factory, tokenizer):
    """A build of three shards, whose cache_path holds the finished cache."""
    folder = tmp_path_factory.mktemp("whole")
    write(folder / "in/a.jsonl", TEXTS[:100])
    write(folder / "in/b.jsonl", TEXTS[100:])
    config = TokenizeConfig(folder / "in", folder / "cache", tokenizer, validation_share=0.2, shard_bytes=1400)
    tokenize(config)
    return config


def same_files(one, other):
    return files_in(Path(one)) == files_in(Path(other))


def pool_of(kind, workers):
    if kind == "threads":
        return ThreadPoolExecutor(workers)
    return ProcessPoolExecutor(workers, multiprocessing.get_context(kind))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize(("kind", "workers"), [("threads", 1), ("threads", 7), ("fork", 3), ("spawn", 2)])
def test_any_executor_writes_the_same_bytes(tmp_path, config, kind, workers):
    ids_of(TokenizedCache(config.cache_path))  # A fork must also work once tensorstore's threads are running.
    fractions = []
    with pool_of(kind, workers) as pool:
        tokenize(replace(config, cache_path=tmp_path), pool, progress=fractions.append)
    assert same_files(tmp_path, config.cache_path)
    assert (len(fractions), sorted(fractions), fractions[-1]) == (3, fractions, 1)


def test_two_builders_of_one_cache_both_succeed(tmp_path, config):
    with ThreadPoolExecutor(2) as pool:
        caches = list(pool.map(tokenize, [replace(config, cache_path=tmp_path)] * 2))
    assert ids_of(caches[0]) == ids_of(caches[1]) == ids_of(TokenizedCache(config.cache_path))


class Died(BaseException):
    pass


@settings(max_examples=15)
@given(st.data())
def test_a_build_that_dies_at_any_write_resumes_to_the_same_bytes(tmp_path_factory, config, data):
    fatal = data.draw(st.integers(0, len(files_in(Path(config.cache_path))) - 1))
    folder, written, real_write = tmp_path_factory.mktemp("died"), [], Folder.write

    def write_or_die(self, name, content):
        written.append(name)
        if len(written) == fatal + 1:
            raise Died
        real_write(self, name, content)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "write", write_or_die)
        with pytest.raises(Died):
            tokenize(replace(config, cache_path=folder))
        with pytest.raises(DataError, match=r"unfinished|no token cache"):
            TokenizedCache(folder)
        tokenize(replace(config, cache_path=folder))
    finished = tuple(name.removesuffix("shard.json") for name in written[:fatal] if name.endswith("shard.json"))
    assert not [name for name in written[fatal + 1 :] if name.startswith(finished)]
    assert written[-1] == "manifest.json"
    assert same_files(folder, config.cache_path)


def test_kill_9_keeps_the_finished_shards(tmp_path, config):
    resumed = replace(config, cache_path=tmp_path)
    script = f"import os\nfrom marin_data import *\ntokenize({resumed!r}, progress=lambda _: os.kill(os.getpid(), 9))"
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == -signal.SIGKILL
    kept = tmp_path / "shards/000000/train/tokens/c/0"
    before = kept.stat()
    write(tmp_path / f"shards/000001/shard.json.{'0' * 32}.tmp", b"half")
    tokenize(resumed)
    assert (kept.stat().st_ino, kept.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert same_files(tmp_path, config.cache_path)


def interrupt(config):
    def die(fraction):
        if fraction == 1:
            raise Died

    with pytest.raises(Died):
        tokenize(config, progress=die)


@pytest.mark.parametrize("change", [{"add_bos": True}, {"shard_bytes": 500}, {"validation_share": 0.5}, "tokenizer"])
def test_shards_of_another_unfinished_build_are_not_kept(tmp_path, config, change):
    if change == "tokenizer":
        change = {"tokenizer": save_tokenizer(tmp_path / "other", byte_spec(["x x"]), eos_token="<|endoftext|>")}
    interrupt(replace(config, cache_path=tmp_path / "cache", **change))
    tokenize(replace(config, cache_path=tmp_path / "cache"))
    assert same_files(tmp_path / "cache", config.cache_path)


@pytest.mark.parametrize("always_checked", [0, 2**20])
def test_an_edit_that_keeps_the_size_is_noticed(tmp_path, tokenizer, monkeypatch, always_checked):
    monkeypatch.setattr(shard, "_ALWAYS_CHECKED_BYTES", always_checked)
    path = write(tmp_path / "a.jsonl", ["one"])
    config = TokenizeConfig(path, tmp_path / "cache", tokenizer, validation_share=0)
    interrupt(config)
    os.utime(write(path, ["two"]), (0, 0))
    assert texts_of(tokenize(config)) == ["two"]
    write(path, ["six"])
    with pytest.raises(DataError, match=r"from other text than .*a\.jsonl now holds"):
        tokenize(config)


def test_an_older_file_of_the_same_name_and_size_is_not_taken_for_the_input(tmp_path, tokenizer):
    one, two = write(tmp_path / "1/a.jsonl", ["one"]), write(tmp_path / "2/a.jsonl", ["two"])
    tokenize(TokenizeConfig(one, tmp_path / "cache", tokenizer))
    os.utime(tmp_path / "cache/started", (2**32, 2**32))
    with pytest.raises(DataError, match="from other text"):
        tokenize(TokenizeConfig(two, tmp_path / "cache", tokenizer))


def test_a_finished_cache_is_reused_and_never_overwritten(tmp_path, config, monkeypatch):
    monkeypatch.delattr(Folder, "write")
    moved = shutil.copytree(config.train_paths[0], tmp_path / "moved")
    assert tokenize(replace(config, train_paths=moved)).path == config.cache_path
    with pytest.raises(DataError, match=r"built with validation_share=0\.2, not 0\.3"):
        tokenize(replace(config, validation_share=0.3))
    with pytest.raises(DataError, match="from other input"):
        tokenize(replace(config, train_paths=moved / "a.jsonl"))
    with pytest.raises(DataError, match=r"No input file matches .* give its path instead"):
        tokenize(replace(config, train_paths=tmp_path / "gone"))


def test_other_peoples_files_are_left_alone(tmp_path, config):
    notes = write(tmp_path / "a/shards/notes.txt", b"mine")
    tokenize(replace(config, cache_path=tmp_path / "a"))
    assert notes.read_bytes() == b"mine"
    for name, message in [("tokenizer/tokenizer.json", "would overwrite"), ("manifest.json", "something else")]:
        write(tmp_path / "b" / name, b"{}")
        with pytest.raises(DataError, match=message):
            tokenize(replace(config, cache_path=tmp_path / "b"))


def test_a_file_that_vanished_during_the_build_is_built_again(tmp_path, config):
    resumed = replace(config, cache_path=tmp_path)
    interrupt(resumed)
    (tmp_path / "shards/000001/train/tokens/c/0").unlink()
    tokenize(resumed)
    assert same_files(tmp_path, config.cache_path)


@pytest.mark.parametrize(
    ("old", "new"), [('"bytes": ', '"bytes": 1'), ('"train": ', '"train": 1'), ('"delimited": true', '"delimited": 0')]
)
def test_an_unfinished_shard_whose_record_was_changed_is_built_again(tmp_path, config, old, new):
    folder = Path(shutil.copytree(config.cache_path, tmp_path / "cache"))
    for name in ("manifest.json", "started"):
        (folder / name).unlink()
    record = folder / "shards/000001/shard.json"
    record.write_text(record.read_text().replace(old, new, 1))
    tokenize(replace(config, cache_path=folder))
    assert same_files(folder, config.cache_path)


def test_a_damaged_copy_of_the_tokenizer_is_not_handed_out(tmp_path):
    cache = build(tmp_path, ["a"])
    save_tokenizer(tmp_path / "cache/tokenizer", byte_spec(["a b"]))
    with pytest.raises(DataError, match=r"tokenizer\.json does not match its hash"):
        _ = cache.tokenizer


def test_a_workers_error_reaches_the_caller(tmp_path, config):
    broken = replace(config, cache_path=tmp_path / "c", train_paths=[*config.train_paths, tmp_path])
    write(tmp_path / "bad.jsonl", b"oops")
    with ThreadPoolExecutor(2) as pool, pytest.raises(DataError, match=r"bad\.jsonl, line 1"):
        tokenize(broken, pool)


@settings(max_examples=10)
@given(st.permutations(TEXTS[:40] * 2), st.integers(800, 4000))
def test_the_split_depends_on_the_text_alone(tmp_path_factory, config, texts, shard_bytes):
    cache = build(tmp_path_factory.mktemp("split"), texts, validation_share=0.2, shard_bytes=shard_bytes)
    held_out = set(texts_of(TokenizedCache(config.cache_path), "validation"))
    assert 10 < len(held_out) < 40
    assert texts_of(cache, "validation") == [text for text in texts if text in held_out]
    assert texts_of(cache, "train") == [text for text in texts if text not in held_out]


def test_no_document_of_validation_paths_is_trained_on(tmp_path, tokenizer):
    write(tmp_path / "in/a.jsonl", ["one", "leak", "two", "leak"])
    validation = write(tmp_path / "in/v.jsonl", ["leak", "three"])
    cache = tokenize(TokenizeConfig(tmp_path / "in", tmp_path / "cache", tokenizer, validation_paths=validation))
    assert (texts_of(cache), texts_of(cache, "validation")) == (["one", "two"], ["leak", "three"])
    assert (cache.skipped["held_out"], cache.origin(1, "validation")) == (2, ("v.jsonl", 2))
    with pytest.raises(DataError, match="nothing to train on"):
        tokenize(TokenizeConfig(validation, tmp_path / "other", tokenizer, validation_paths=validation))


def test_a_cache_can_be_moved_away_from_its_input_and_tokenizer(tmp_path):
    moved = Path(build(tmp_path / "old", TEXTS).path).rename(tmp_path / "né [1]::x")
    shutil.rmtree(tmp_path / "old")
    cache = TokenizedCache(moved)
    cache.verify()
    assert (texts_of(cache), cache.tokenizer) == (TEXTS, f"{moved}/tokenizer")
    assert cache.num_tokens() == sum(len(text.encode()) + 1 for text in TEXTS)


@pytest.mark.parametrize("damage", ["delete", "truncate", "overwrite"])
def test_damage_to_any_file_is_named_and_the_advice_mends_only_its_shard(tmp_path, config, damage, monkeypatch):
    folder = Path(shutil.copytree(config.cache_path, tmp_path / "cache"))
    whole, written, real_write = files_in(folder), [], Folder.write
    monkeypatch.setattr(Folder, "write", lambda *arguments: written.append(arguments[1]) or real_write(*arguments))
    for name, content in whole.items():
        if name.startswith(("started", "shards/000000", "shards/000002", "shards/000001/validation")):
            continue
        if damage == "delete":
            (folder / name).unlink()
        else:
            write(folder / name, content[:-9] if damage == "truncate" else content[:12] + b"damaged!" + content[20:])
        with pytest.raises(DataError, match="unfinished" if (name, damage) == ("manifest.json", "delete") else name):
            TokenizedCache(folder).verify()
        for lost in {name, "manifest.json"}:
            (folder / lost).unlink(missing_ok=True)
        tokenize(replace(config, cache_path=folder))
        assert files_in(folder) == whole
    assert {name.split("/")[1] for name in written if name.startswith("shards/")} == {"000001"}


def test_verify_notices_another_caches_sound_file(tmp_path):
    one, other = build(tmp_path / "1", ["one"]), build(tmp_path / "2", ["two"])
    shutil.copy(f"{other.path}/shards/000000/train/tokens/c/0", f"{one.path}/shards/000000/train/tokens/c/0")
    with pytest.raises(DataError, match="shards/000000/train/tokens does not match its hash"):
        one.verify()


def test_arrays_of_many_files_open_in_plain_tensorstore(tmp_path, monkeypatch):
    import tensorstore

    monkeypatch.setattr(arrays, "CHUNK", 64)
    monkeypatch.setattr(arrays, "CHUNKS_PER_FILE", 4)
    cache = build(tmp_path, TEXTS)
    cache.verify()
    array = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{cache.path}/shards/000000/train/tokens/"})
    assert np.array(array.result()).tolist() == [token for text in TEXTS for token in (*text.encode(), EOS)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_paths": []}, "nothing to tokenize"),
        ({"train_paths": [3]}, "must be a path"),
        ({"cache_path": ""}, "must be a path"),
        ({"cache_path": "memory://cache"}, 'the scheme "memory" is not supported'),
        ({"validation_share": 1}, "below 1"),
        ({"validation_share": float("nan")}, "below 1"),
        ({"format": "xml"}, "format must be one of"),
        ({"shard_bytes": 0}, "shard_bytes must be"),
        ({"bos_token": "<s>"}, "Set `add_bos=True`"),
    ],
)
def test_bad_settings_are_named(config, change, message):
    with pytest.raises(DataError, match=message):
        tokenize(replace(config, **change))
