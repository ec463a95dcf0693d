"""The built-in ladder from an empty store, as a user runs it: its time, its memory and its forecast."""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

DELPHI = Path(sysconfig.get_path("scripts"), "delphi")


def measure(title, folder, *arguments):
    """Runs `delphi`, and gives its JSON. Memory is the sum over its processes, so shared pages count in each."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([DELPHI, *arguments, "--json"], cwd=folder, stdout=subprocess.PIPE)
    while True:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        with contextlib.suppress(subprocess.TimeoutExpired):
            output = process.communicate(timeout=1)[0]
            break
    if process.returncode:
        sys.exit(process.returncode)
    outcome = json.loads(output)
    print(f"{title}: {time.perf_counter() - started:.1f} s, {peak / 1e9:.2f} GB, {outcome['built']} steps built")
    return outcome


def describe(outcome, store):
    target = outcome["target"]
    print(f"  {sum(budget['bracketed'] for budget in outcome['budgets'])} of {len(outcome['budgets'])} bracketed")
    print("  forecast {forecast:.4f}, from {low:.4f} to {high:.4f}; observed {observed:.4f}".format(**target))
    records = [json.loads(path.read_bytes()) for path in store.glob("tokens/*/.steps/*.record.json")]
    print(f"  tokenizing took {sum(record['seconds'] for record in records):.1f} s of one core")


def write_larger_ladder(store, folder, copies):
    """The same ladder on numbered copies of the text, which are therefore distinct documents."""
    folder.mkdir()
    subprocess.run([DELPHI, "init"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    for source in store.glob("text/*/*/*.jsonl"):
        texts = [json.loads(line)["text"] for line in source.read_bytes().splitlines()]
        with (folder / f"{source.parts[-3]}-{source.name}").open("w") as file:
            file.writelines(json.dumps({"text": f"{text}\n{copy}"}) + "\n" for copy in range(copies) for text in texts)
    ladder = folder / "LADDER.toml"
    ladder.write_text(re.sub(r'installed = "(\w+)/(\w+)"', r'path = "\1-\2.jsonl"', ladder.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A new folder to work in.")
    parser.add_argument("--sft", action="store_true", help="Also fine-tune the ladder's model.")
    parser.add_argument("--text", type=int, metavar="N", help="Also run the ladder on N times the text.")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True)
    store = folder / "marin-store"

    describe(measure("From an empty store", folder, "run", "--store", store), store)
    measure("Again", folder, "run", "--store", store)
    shutil.rmtree(store / "tokens")
    measure("With the token caches deleted", folder, "run", "--store", store)
    if arguments.sft:
        outcome = measure("Fine-tuning", folder, "sft", "--store", store)
        print(f"  {outcome['data']}\n  {outcome['tuned']}\n  {outcome['turns']}")
    if arguments.text:
        write_larger_ladder(store, larger := folder / "larger", arguments.text)
        describe(measure(f"On {arguments.text} times the text", larger, "run", "LADDER.toml"), larger / "marin-store")


if __name__ == "__main__":
    main()
