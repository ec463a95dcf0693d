"""Asks ladders whether cleaning pays, on the standard library's source with and without planted copies and junk.

python benchmarks/cleaning_question.py
"""

import json
import random
import subprocess
import sysconfig
import tempfile
from pathlib import Path

PAGES, PAGE_CHARACTERS, COPIED_PAGES = 2000, 1000, 5
FILTER = "def keep(text):\n    return len(text) < 50 * len(text.split())\n"
LADDER = """\
store = "store"
targets = [{ width = 16, tokens = 2e5 }]
seeds = [0, 1, 2, 3]
hardware.workers = 1
recipe = { seq_len = 32, overrides = { head_dim = 8, max_layers = 1, max_batch = 16 } }

[sources.code]
path = "code.jsonl"
weight = 1
validation_share = 0.05
clean = { dedup = "near", filter = "filters.py:keep" }

[variants.raw]
clean = false
[variants.cleaned]
"""
NAMING_OTHER_TEXT = 'validation = ["other"]\nsources.other.path = "other.jsonl"\n'


def pages_of(files):
    texts = (file.read_text(errors="replace") for file in files)
    return [text[start : start + PAGE_CHARACTERS] for text in texts for start in range(0, len(text), PAGE_CHARACTERS)]


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def ask(title, folder, ladder):
    (folder / "LADDER.toml").write_text(ladder)
    command = [Path(sysconfig.get_path("scripts"), "delphi"), "run", folder / "LADDER.toml", "--json"]
    outcome = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    verdict, cleaned = outcome["variants"]["cleaned"], outcome["cleaned"]["cleaned"]["code"]
    print(f"{title}: {verdict['verdict']}. Of {cleaned['documents']:,} documents it dropped {cleaned['dropped']}.")
    only = {"the one score": outcome["mixtures"]["cleaned"]["targets"][0]["against_baseline"]}
    for name, found in ({way: verdict[way] for way in ("on_kept", "on_all") if way in verdict} or only).items():
        print(f"  {name}: {found['change']:+.2%} ({found['low']:+.2%} to {found['high']:+.2%})", flush=True)


def main():
    draw, files = random.Random(0), sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    draw.shuffle(files)
    other, pages = draw.sample(pages_of(files[:20]), 100), draw.sample(pages_of(files[20:]), PAGES)
    copies = [f"{draw.choice(pages[:COPIED_PAGES])} {number}" for number in range(PAGES)]
    junk = [draw.randbytes(PAGE_CHARACTERS // 2).hex() for _ in range(PAGES // 2)]
    for title, planted in {"Copies and junk": copies + junk, "Nothing planted": [], "Copies": copies}.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write(folder / "code.jsonl", draw.sample(pages + planted, len(pages + planted)))
            write(folder / "other.jsonl", other)
            (folder / "filters.py").write_text(FILTER)
            ask(title, folder, LADDER)
            ask(f"{title}, on the `validation` that is named", folder, NAMING_OTHER_TEXT + LADDER)


if __name__ == "__main__":
    main()
