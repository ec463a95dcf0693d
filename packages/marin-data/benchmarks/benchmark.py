"""Measures marin-data against its targets, with each baseline taken in the same run.

    python benchmarks/benchmark.py [tokenize] [read] [open] [s3] [learn] [--megabytes N]

The corpus is the Python source installed beside this interpreter, repeated until it is large enough. It needs the
GPT-2 tokenizer from the Hub, and `s3` needs moto and s3fs. Run it under both tokenizers 1.0 and 0.23.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import resource
import shutil
import statistics
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from marin_data import (
    BlockShuffleConfig,
    LearnTokenizerConfig,
    TextSource,
    TokenizeConfig,
    TokenizedCache,
    learn_tokenizer,
    lm_mixture_data_config,
    tokenize,
)

IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")
SEQ_LEN = 4096
BATCH = 256


def report(what, figure, target=""):
    print(f"  {what:<66}{figure:>18}   {target and f'target: {target}'}", flush=True)


def write_corpus(folder, megabytes, files=3):
    """JSON Lines files that hold `megabytes` of text between them."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    # A fixed stride, so that a small corpus has the same make-up as a large one.
    paths = [path for start in range(97) for path in paths[start::97]]
    texts = (text for path in itertools.cycle(paths) if (text := path.read_text("utf-8", errors="replace")))
    folder.mkdir()
    for number in range(files):
        with (folder / f"{number}.jsonl").open("w") as file:
            size = 0
            while size < megabytes * 1e6 / files:
                text = next(texts)
                size += len(text.encode())
                file.write(json.dumps({"text": text}) + "\n")
            file.flush()
            os.fsync(file.fileno())  # Otherwise the disk is still writing the corpus while a build is timed.
    return folder


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def bare_seconds(corpus, tokenizer):
    """Time inside `encode_batch` alone, on texts that are already in memory. The ids are never even looked at."""
    backend = tokenizers.Tokenizer.from_file(tokenizer)
    backend = backend.compile() if IS_COMPILED else backend
    seconds = 0.0
    for path in sorted(corpus.iterdir()):
        with path.open() as lines:
            while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 256)]:
                start = time.perf_counter()
                backend.encode_batch(texts)
                seconds += time.perf_counter() - start
    return seconds


def timed_tokenize(corpus, cache, tokenizer):
    start = time.perf_counter()
    tokenize(TokenizeConfig([corpus], cache, tokenizer))
    return time.perf_counter() - start, peak_memory()


def timed_learn(corpus, folder):
    start = time.perf_counter()
    learn_tokenizer(LearnTokenizerConfig({"code": TextSource(corpus)}, {"code": 1}, 32_768, folder))
    return time.perf_counter() - start, peak_memory()


def peak_memory():
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage also counts the peak of the process that started this one.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory_label(corpus, megabytes):
    """The peak follows the largest document, which is read whole."""
    largest = 0
    for path in corpus.iterdir():
        with path.open("rb") as lines:
            largest = max(largest, *map(len, lines))
    return f"peak memory, {megabytes:g} MB of text, longest line {largest / 1e6:.1f} MB"


def benchmark_tokenize(scratch, corpus, tokenizer, megabytes):
    print(f"Tokenizing {megabytes} MB with GPT-2")
    bare = in_new_process(bare_seconds, corpus, tokenizer)
    seconds, peak = in_new_process(timed_tokenize, corpus, scratch / "cache", tokenizer)
    small = write_corpus(scratch / "small", megabytes / 10)
    _, small_peak = in_new_process(timed_tokenize, small, scratch / "small-cache", tokenizer)
    cache = TokenizedCache(scratch / "cache")
    stored = sum(path.stat().st_size for path in (scratch / "cache/shards").rglob("*") if path.is_file())
    report("bare encode_batch", f"{megabytes / bare:.1f} MB/s")
    report("tokenize, from loading the tokenizer to the manifest", f"{megabytes / seconds:.1f} MB/s")
    report("share of the bare rate", f"{bare / seconds:.0%}", "at least 50%" if IS_COMPILED else "at least 85%")
    report(memory_label(small, megabytes / 10), f"{small_peak / 1e6:.0f} MB")
    report(memory_label(corpus, megabytes), f"{peak / 1e6:.0f} MB", "under 500 MB, and flat")
    tokens = cache.num_tokens() + cache.num_tokens("validation")
    report("on disk", f"{stored / tokens:.2f} bytes/token", "at most 1")


def benchmark_learn(scratch):
    print("Learning 32,768 tokens from 1,000 MB")
    seconds, peak = in_new_process(timed_learn, write_corpus(scratch / "large", 1000), scratch / "learnt")
    report("time", f"{seconds:.0f} s")
    report("peak memory", f"{peak / 1e6:.0f} MB", "under 2,000 MB")


def tokens_per_second(read, rows):
    starts = range(0, rows - BATCH + 1, BATCH)
    begin = time.perf_counter()
    for start in starts:
        read(start, start + BATCH)
    return f"{len(starts) * BATCH * SEQ_LEN / (time.perf_counter() - begin) / 1e6:.0f}M tokens/s"


def benchmark_read(scratch, corpus, tokenizer):
    caches = {
        path.stem: tokenize(TokenizeConfig([path], scratch / f"source-{path.stem}", tokenizer))
        for path in sorted(corpus.iterdir())
    }
    rows = sum(cache.num_tokens() // SEQ_LEN for cache in caches.values())
    print(f"Reading shuffled rows of {SEQ_LEN:,} from three sources, {rows:,} rows in all, {BATCH} to a call")
    with (scratch / "flat").open("wb") as file:
        for cache in caches.values():
            for document in cache.documents():
                file.write(document.astype(np.uint16).tobytes())
    flat = np.memmap(scratch / "flat", np.uint16, "r", shape=(rows, SEQ_LEN))
    order = np.random.default_rng(0).permutation(rows)
    gather = tokens_per_second(lambda start, stop: flat[order[start:stop]].astype(np.int32), rows)
    report("NumPy gather from an uncompressed memory map, tokens only", gather)

    weights = dict.fromkeys(caches, 1)
    data = lm_mixture_data_config(caches, weights).open(SEQ_LEN)
    report("first epoch, every token decompressed", tokens_per_second(data.rows, rows), "at least 60M")
    report("the same rows again, from memory", tokens_per_second(data.rows, rows))
    data = lm_mixture_data_config(caches, weights, shuffle=BlockShuffleConfig(256, 16)).open(SEQ_LEN)
    report("windows of 16 blocks, so the sources exceed what is kept", tokens_per_second(data.rows, rows))
    data = lm_mixture_data_config(caches, weights).open(SEQ_LEN, memory_bytes=0)
    report("memory_bytes=0, row by row", tokens_per_second(data.rows, min(rows, 16 * BATCH)))


def benchmark_open(scratch, tokenizer):
    print("Opening 1,000 sources")
    tokenize(TokenizeConfig([write_corpus(scratch / "tiny", 0.1)], scratch / "many/0", tokenizer))
    for number in range(1, 1000):
        shutil.copytree(scratch / "many/0", scratch / f"many/{number}", copy_function=os.link)
    caches = {f"source-{number}": scratch / f"many/{number}" for number in range(1000)}
    weights = dict(zip(caches, np.random.default_rng(0).uniform(0.1, 1, 1000), strict=True))
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        lm_mixture_data_config(caches, weights).open(SEQ_LEN).rows(10**10, 10**10 + 64)
        timings.append(time.perf_counter() - start)
    report("open, then read 64 rows at row 10^10 (median of 3)", f"{statistics.median(timings):.2f} s", "seconds")


class GetCounter(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += "GET /" in record.getMessage()


def benchmark_s3(scratch, tokenizer):
    import s3fs
    from moto.server import ThreadedMotoServer

    log, counter = logging.getLogger("werkzeug"), GetCounter()
    log.addHandler(counter)
    log.setLevel(logging.INFO)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.pop("AWS_ENDPOINT_URL_S3", None)
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_DEFAULT_REGION="us-east-1",
    )
    try:
        s3fs.S3FileSystem().call_s3("create_bucket", Bucket="benchmark")
        corpus = write_corpus(scratch / "remote", 100 if IS_COMPILED else 20, files=1)
        cache = tokenize(TokenizeConfig([corpus], "s3://benchmark/cache", tokenizer))
        shuffle, memory = BlockShuffleConfig(256, 4), 16 * 2**20
        print(f"Reading 1,024 of {cache.num_tokens() // SEQ_LEN:,} rows from S3 (moto), keeping 16 MiB in memory")
        for name, kind in [("block shuffle, windows of 4 blocks", shuffle), ("full permutation", "full")]:
            data = lm_mixture_data_config({"code": cache}, {"code": 1}, shuffle=kind).open(SEQ_LEN, memory_bytes=memory)
            before = counter.count
            for start in range(0, 1024, 32):
                data.rows(start, start + 32)
            report(name, f"{counter.count - before:,} requests")
    finally:
        server.stop()


def main():
    every_part = ["tokenize", "read", "open", "s3", "learn"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=every_part, help=", ".join(every_part))
    parser.add_argument("--megabytes", type=int, default=500 if IS_COMPILED else 30)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(every_part):
        parser.error(f"there is no part {unknown.pop()}")
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    print(f"tokenizers {tokenizers.__version__}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if {"tokenize", "read"} & set(arguments.parts):
            corpus = write_corpus(scratch / "corpus", arguments.megabytes)
        if "tokenize" in arguments.parts:
            benchmark_tokenize(scratch, corpus, tokenizer, arguments.megabytes)
        if "read" in arguments.parts:
            benchmark_read(scratch, corpus, tokenizer)
        if "open" in arguments.parts:
            benchmark_open(scratch, tokenizer)
        if "s3" in arguments.parts:
            benchmark_s3(scratch, tokenizer)
        if "learn" in arguments.parts:
            benchmark_learn(scratch)


if __name__ == "__main__":
    main()
