"""Measures cleaning and the search for leaks, on the text of the installed Python files with planted copies.

    python benchmarks/cleaning.py [--datatrove PYTHON] [--gigabytes 1 10]

`--datatrove` names an interpreter that has datatrove, orjson, regex, spacy, tokenizers and xxhash<4.
Each size needs four times as much room in TMPDIR.
"""

import argparse
import ast
import json
import os
import random
import re
import shutil
import string
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from collections import Counter, defaultdict
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from marin_data import (
    LearnTokenizerConfig,
    ScoredSource,
    TextSource,
    TokenizeConfig,
    find_leaks,
    learn_tokenizer,
    tokenize,
)

DATATROVE = """
import sys, time
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import load_word_tokenizer

corpus, work = sys.argv[1:]
load_word_tokenizer("en").word_tokenize("Loading is not timed.")
stages = [
    ([JsonlReader(corpus), dedup.MinhashDedupSignature(f"{work}/signatures")], 1),
    ([dedup.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets")], 14),
    ([dedup.MinhashDedupCluster(f"{work}/buckets", f"{work}/ids")], 1),
    ([JsonlReader(corpus), dedup.MinhashDedupFilter(f"{work}/ids"), JsonlWriter(f"{work}/out", compression=None)], 1),
]
start = time.process_time()
for number, (pipeline, tasks) in enumerate(stages):
    LocalPipelineExecutor(pipeline, tasks, workers=1, logging_dir=f"{work}/logs{number}").run()
print(time.process_time() - start)
"""
# The peak is the kernel's for this program alone. `ru_maxrss` would include that of the process that started it.
MARIN_DATA = """
import sys, time
from marin_data import CleanConfig, TextSource, clean

corpus, work = sys.argv[1:]
start = time.process_time()
clean(CleanConfig(TextSource([corpus], validation_share=0), f"{work}/out", dedup="near"))
print(time.process_time() - start, next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def python_files(folder):
    paths = (path for path in sorted(Path(folder).rglob("*.py")) if "test" not in str(path.relative_to(folder)))
    return [path.read_text(errors="replace") for path in paths if "site-packages" not in path.relative_to(folder).parts]


def pages_of(files):
    """Cuts files at blank lines into documents of 1,000 characters or a little more."""
    for file in files:
        page = ""
        for paragraph in file.split("\n\n"):
            if len(page := f"{page}{paragraph}\n\n") >= 1000:
                yield page
                page = ""


def edited(text, share, draw):
    """With that share of its words replaced."""
    return re.sub(r"\S+", lambda word: f"w{draw.getrandbits(30)}" if draw.random() < share else word[0], text)


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps({"id": str(number), "text": text}) + "\n" for number, text in enumerate(texts))
    return path


def with_copies(pages, draw):
    """The pages and a fifth as many edited copies, shuffled, and the places of each copy and its page."""
    originals = draw.choices(range(len(pages)), k=len(pages) // 5)
    texts = pages + [edited(pages[page], draw.choice([0, 0.005, 0.01, 0.03, 0.1, 0.2]), draw) for page in originals]
    order = draw.sample(range(len(texts)), len(texts))
    place = {number: place for place, number in enumerate(order)}
    return [texts[number] for number in order], [(place[a], place[b]) for b, a in enumerate(originals, len(pages))]


def five_grams(text):
    words = text.lower().split()
    return {hash(tuple(words[start : start + 5])) for start in range(max(1, len(words) - 4))}


def jaccard(one, other):
    return len(one & other) / len(one | other)


def run(python, program, corpus, work):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([python, "-c", program, corpus, work], capture_output=True, text=True, env=offline)
    if done.returncode:
        sys.exit(done.stderr)
    return [float(number) for number in done.stdout.split()]


def measure_copies(pages, folder, programs):
    texts, pairs = with_copies(pages, random.Random(0))
    corpus, grams = write(folder / "corpus/all.jsonl", texts), [five_grams(text) for text in texts]
    close = [(a, b) for a, b in pairs if jaccard(grams[a], grams[b]) >= 0.9]
    megabytes = corpus.stat().st_size / 1e6
    print(f"{len(texts):,} documents, {megabytes:.1f} MB, with {len(close):,} planted copies of similarity 0.9 or more")
    for name, (python, program) in programs.items():
        seconds, *_ = run(python, program, corpus.parent, folder / name)
        kept = {int(json.loads(line)["id"]) for path in (folder / name / "out").glob("*.jsonl") for line in path.open()}
        holders = defaultdict(list)
        for document in kept:
            for gram in grams[document]:
                holders[gram].append(document)
        nearest = []
        for document in set(range(len(texts))) - kept:
            shared = Counter(other for gram in grams[document] for other in holders[gram])
            similarities = (n / (len(grams[document]) + len(grams[other]) - n) for other, n in shared.items())
            nearest.append(max(similarities, default=0))
        print(
            f"  {name}: {megabytes / seconds:.2f} MB per CPU-second; "
            f"{sum(not {a, b} <= kept for a, b in close):,} of those copies removed; "
            f"of {len(nearest):,} removed, {sum(each < 0.5 for each in nearest)} have no kept document of 0.5 or more "
            f"(the least is {min(nearest):.2f})"
        )


def measure_size(pages, folder, gigabytes):
    """Each file has the same text under another substitution of letters, so that no file repeats another."""
    texts, _ = with_copies(pages, random.Random(0))
    size, corpus = 0, folder / "corpus"
    for number in count():
        letters = "".join(random.Random(number).sample(string.ascii_lowercase, 26))
        cipher = str.maketrans(string.ascii_letters, letters + letters.upper())
        size += write(corpus / f"{number:05d}.jsonl", (text.translate(cipher) for text in texts)).stat().st_size
        if size >= gigabytes * 1e9:
            break
    seconds, kilobytes = run(sys.executable, MARIN_DATA, corpus, folder)
    print(f"{size / 1e9:.2f} GB: {size / 1e6 / seconds:.1f} MB per CPU-second, {kilobytes / 1024:,.0f} MiB at the peak")
    shutil.rmtree(folder)


def docstrings_of(files):
    definitions = (node for file in files for node in ast.parse(file).body if isinstance(node, ast.FunctionDef))
    return sorted({text for node in definitions if (text := ast.get_docstring(node))})


def measure_leaks(training, folder):
    """NumPy was written apart from the standard library, so its text should be found only where it was planted."""
    draw, files = random.Random(0), python_files(Path(find_spec("numpy").origin).parent)
    pages = draw.sample(list(pages_of(files)), 900)
    licence = (Path(__file__).parents[1] / "LICENSE").read_text()[:2000]
    corpus = write(folder / "training.jsonl", [licence + page for page in training[:50]] + training[50:])
    tokenizer, numbers = folder / "tokenizer", count()
    learn_tokenizer(
        LearnTokenizerConfig({"all": TextSource([corpus])}, {"all": 1}, 4096, tokenizer, sample_bytes=10**6)
    )

    def cache(path):
        return tokenize(TokenizeConfig([path], path.with_suffix(""), tokenizer, validation_share=0))

    def search(title, trained, documents, items):
        paths = {name: write(folder / f"{next(numbers)}.jsonl", texts) for name, texts in documents.items()}
        scored = {name: ScoredSource(cache(path), held_out=False) for name, path in paths.items()}
        report = find_leaks({"training": cache(trained)}, scored, items)
        print(f"{title}, in {trained.stat().st_size / 1e6:.1f} MB:")
        for name, leaks in (report.sources | report.texts).items():
            print(f"  {name}: {len(leaks.left_out)} of {len(leaks.left_out) + leaks.scored} left out")

    search(
        "False alarms",
        corpus,
        {"documents": pages, "documents after a shared licence": [licence + page for page in pages]},
        {"docstrings as items": docstrings_of(files), "five words as items": [words_of(page, 5) for page in pages]},
    )
    copies = [f"{draw.choice(training)} {page} {draw.choice(training)}" for page in pages[:100]]
    copies += [textwrap.fill(page.upper(), 50) for page in pages[100:200]]
    copies += [edited(page, 0.05, draw) for page in pages[200:300]]
    search(
        "Planted leaks",
        write(folder / "planted.jsonl", copies),
        {"inside other text": pages[:100], "in capitals": pages[100:200], "one word in 20 replaced": pages[200:300]},
        {f"{size} words as items": [words_of(page, size) for page in pages[:100]] for size in (5, 20)},
    )


def words_of(page, size):
    return " ".join(page.split()[5 : 5 + size])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datatrove", metavar="PYTHON")
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.2])
    arguments = parser.parse_args()
    pages = list(dict.fromkeys(pages_of(python_files(sysconfig.get_path("stdlib")))))
    programs = {"marin-data": (sys.executable, MARIN_DATA)}
    if arguments.datatrove:
        programs["datatrove"] = arguments.datatrove, DATATROVE
    with tempfile.TemporaryDirectory() as scratch:
        measure_leaks(pages, Path(scratch, "leaks"))
        measure_copies(random.Random(0).sample(pages, 4000), Path(scratch, "copies"), programs)
        for gigabytes in arguments.gigabytes:
            measure_size(pages, Path(scratch, "size"), gigabytes)


if __name__ == "__main__":
    main()
