"""Caches in buckets: S3 on local moto and MinIO servers, and the mapping of gs://, which is never contacted."""

import gzip
import logging
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest
from corpora import build, files_in, jsonl, numbered, texts_of, write
from marin_data import (
    BlockShuffleConfig,
    CleanConfig,
    DataError,
    TextSource,
    TokenizeConfig,
    TokenizedCache,
    _storage,
    clean,
    lm_mixture_data_config,
    tokenize,
)


def test_gs_is_mapped_to_tensorstores_driver(monkeypatch):
    import tensorstore

    monkeypatch.setattr(_storage, "filesystem", lambda location: (None, location.removeprefix("gs://")))
    spec = _storage.Folder("gs://bucket/some/cache/").kvstore_spec()
    assert tensorstore.KvStore.Spec(spec) == tensorstore.KvStore.Spec("gs://bucket/some/cache/")


def test_a_missing_cloud_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(DataError, match=r"\./packages/marin-data\[gcs\]"):
        TokenizedCache("gs://bucket/cache")


@pytest.fixture(scope="module")
def s3():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_REGION"):
            patch.delenv(name, raising=False)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        fs = fsspec.filesystem("s3")
        fs.call_s3("create_bucket", Bucket="bucket")
        yield fs
    server.stop()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """The address of a server that checks keys and regions, as moto does not."""
    if not shutil.which("minio"):
        pytest.skip("minio is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    home, place = tmp_path_factory.mktemp("minio"), "{}:{}".format(*address)
    settings = {"ROOT_USER": "user", "ROOT_PASSWORD": "password", "SITE_REGION": "eu-north-1"}
    env = {f"MINIO_{name}": value for name, value in (settings | {"UPDATE": "off", "BROWSER": "off"}).items()}
    command = ["minio", "server", "--quiet", "--certs-dir", home / "certs", "--address", place, home / "data"]
    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(address):
                    break
                time.sleep(0.1)
            yield f"http://{place}"
        finally:
            server.kill()


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("keys", ["environment", "profile", "process"])
def test_one_set_of_aws_settings_serves_writing_and_reading(tmp_path, monkeypatch, minio, keys):
    s3fs = pytest.importorskip("s3fs")
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    helper = write(tmp_path / "keys", b'{"Version": 1, "AccessKeyId": "user", "SecretAccessKey": "password"}')
    profile = {
        "environment": "",
        "profile": "aws_access_key_id = user\naws_secret_access_key = password",
        "process": f"credential_process = cat {helper}",  # As with SSO, another program hands the keys over.
    }[keys]
    file = write(tmp_path / "config", f"[profile lab]\nendpoint_url = {minio}\nregion = eu-north-1\n{profile}".encode())
    variables = {"CONFIG_FILE": file, "SHARED_CREDENTIALS_FILE": tmp_path / "none", "PROFILE": "lab"}
    if keys == "environment":
        variables |= {"ACCESS_KEY_ID": "user", "SECRET_ACCESS_KEY": "password"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    monkeypatch.setattr(s3fs.S3FileSystem, "_cache", {})
    s3fs.S3FileSystem().call_s3("create_bucket", Bucket=keys)

    texts = numbered("a", 60)
    local = TokenizeConfig(tmp_path / "corpus.jsonl", build(tmp_path, texts).path, tmp_path / "tokenizer")
    remote = tokenize(replace(local, cache_path=f"s3://{keys}/cache", validation_share=0))
    assert texts_of(remote) == texts
    data = lm_mixture_data_config({"a": remote}, {"a": 1}).open(16, memory_bytes=0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert np.array_equal(pool.submit(data.rows, 0, 4).result(120).tokens, data.rows(0, 4).tokens)


@pytest.mark.full
def test_a_build_from_s3_to_s3_resumes_on_other_processes_and_matches_a_local_one(tmp_path, s3):
    texts = numbered("a", 60)
    local = build(tmp_path, texts, validation_share=0.2, shard_bytes=800)
    s3.pipe_file("bucket/in/corpus.jsonl", jsonl(texts))
    s3.pipe_file("bucket/tokenizer/tokenizer.json", (tmp_path / "tokenizer/tokenizer.json").read_bytes())
    config = TokenizeConfig(
        "s3://bucket/in", "s3://bucket/a cache", "s3://bucket/tokenizer", validation_share=0.2, shard_bytes=800
    )
    with pytest.raises(ZeroDivisionError):
        tokenize(config, progress=lambda _: 1 / 0)
    with pytest.raises(DataError, match="unfinished"):
        TokenizedCache(config.cache_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = tokenize(config, pool)
    remote.verify()
    s3.invalidate_cache()
    stored = {name.removeprefix("bucket/a cache/"): s3.cat_file(name) for name in s3.find("bucket/a cache")}
    assert stored == files_in(Path(local.path))
    here, there = (lm_mixture_data_config({"a": cache}, {"a": 1}).open(16) for cache in (local, config))
    assert np.array_equal(here.rows(0, 90).tokens, there.rows(0, 90).tokens)
    assert here.trace(3) == there.trace(3)

    for name in ["a.jsonl.gz", "b.jsonl.gz", ".c.jsonl.gz"]:
        s3.pipe_file(f"bucket/zipped/{name}", gzip.compress(jsonl([name])))
    zipped = replace(config, train_paths="s3://bucket/zipped/*.gz", cache_path=tmp_path / "z", validation_share=0)
    assert texts_of(tokenize(zipped)) == ["a.jsonl.gz", "b.jsonl.gz"]
    with pytest.raises(DataError, match="No input file matches"):
        tokenize(replace(zipped, train_paths="s3://bucket/none/*.gz", cache_path=tmp_path / "none"))


@pytest.mark.full
def test_cleaning_from_s3_to_s3_resumes_and_matches_a_local_one(tmp_path, s3, tokenizer):
    texts = numbered("a", 40) + [text.upper() for text in numbered("a", 10)]
    s3.pipe_file("bucket/raw/corpus.jsonl", jsonl(texts))
    remote = CleanConfig(TextSource("s3://bucket/raw"), "s3://bucket/cleaned", dedup="near", shard_bytes=600)
    local = replace(remote, source=TextSource(write(tmp_path / "corpus.jsonl", texts)), output_path=tmp_path / "out")
    with pytest.raises(ZeroDivisionError):
        clean(remote, progress=lambda _: 1 / 0)
    assert (result := clean(remote)) == clean(local) and result.dropped["near"] == 10
    s3.invalidate_cache()
    stored = {name.removeprefix("bucket/cleaned/"): s3.cat_file(name) for name in s3.find("bucket/cleaned")}
    assert stored == files_in(tmp_path / "out")
    cache = tokenize(TokenizeConfig(remote.output_path, tmp_path / "cache", tokenizer, validation_share=0))
    assert cache.origin(39) == ("corpus.jsonl", 40)


@pytest.mark.full
def test_the_block_shuffle_takes_a_fraction_of_the_requests(tmp_path, s3, caplog):
    letters = np.random.default_rng(0).integers(97, 123, (64, 2**15), np.uint8)
    local = build(tmp_path, [row.tobytes().decode()[1:] for row in letters])
    for name, content in files_in(Path(local.path)).items():
        s3.pipe_file(f"bucket/large/{name}", content)
    caplog.set_level(logging.INFO, "werkzeug")

    def requests(shuffle):
        config = lm_mixture_data_config({"a": "s3://bucket/large"}, {"a": 1}, shuffle=shuffle)
        data = config.open(1024, memory_bytes=2**20)  # A quarter of the source.
        caplog.clear()
        for start in range(0, 256, 8):
            data.rows(start, start + 8)
        return sum("GET /" in message for message in caplog.messages)

    blocks, full = requests(BlockShuffleConfig(64, 4)), requests("full")
    assert 0 < blocks <= 8  # The window's four blocks, and the index of the file that holds them.
    assert full > 5 * blocks
