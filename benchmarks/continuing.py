"""Continued training of a real model on two cores: the rates, the forgetting, the forecast, and a fine-tuning.

The text is that of Debian's fortunes, fortunes-de and fortunes-it. docs/continuing.md has the results.
"""

import argparse
import json
import subprocess
import sysconfig
from pathlib import Path

from marin_steps import InProcess
from marin_train import AdamH, WarmupStableDecay

from experiments.runs import Corpus, Lab, Mixture, Numerics, Run, Scoring, Source, Tokenizer
from experiments.runs.saved_model import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {"english": "people", "german": "de/zitate", "italian": "it/italia"}


def write_text(fortunes, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in FILES.items():
        texts = [text.strip() for text in (fortunes / file).read_text("utf-8", "replace").split("\n%\n")]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts if text))


def rates(folder, arguments):
    """On Italian, so that the German of the other measurements has no say in the defaults."""
    base = find_model(arguments.model)
    sources = {name: Source(path=f"{folder}/{name}.jsonl", validation_share=0.1) for name in ("italian", "english")}
    data = Mixture(Corpus(sources, Tokenizer(path=base.finished_weights().tokenizer)), {"italian": 1})
    lab, scoring = Lab(f"{folder}/store", backend=InProcess()), Scoring(list(sources), rows=16)
    for rate in arguments.rates:
        optimizer = AdamH(rate, 0.3 * rate, beta2=0.99, schedule=WarmupStableDecay(0.1, 0.4))
        options = {"batch_size": 4, "seq_len": 64, "numerics": Numerics("float32"), "init": base}
        (measured,) = lab.measure([Run(data, None, optimizer, arguments.tokens, **options)], scoring)
        print(
            rate, {name: round(score.bits_per_byte, 4) for name, score in measured.scores.sources.items()}, flush=True
        )


def delphi(folder, *arguments):
    command = [Path(sysconfig.get_path("scripts"), "delphi"), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def write_ladder(folder, name, model, text):
    """Steps of 2 rows of 64 tokens, so that two cores can take a useful number."""
    (folder / f"{name}.toml").write_text(f"""
store = "store"
init = "{model}"
validation = ["german", "english"]
validation_rows = 16
recipe = {{ seq_len = 64, overrides = {{ min_batch = 2 }} }}
sources.german = {{ path = "german.jsonl", validation_share = 0.1 }}
sources.english = {{ path = "english.jsonl", validation_share = 0.1 }}
mixtures.replay = {{ german = 3, english = 1 }}
{text}
""")
    return f"{name}.toml"


def show(outcome):
    for name, ladder in outcome["mixtures"].items():
        for target in ladder["targets"]:
            keys = "tokens", "before", "sources", "forecast", "low", "high", "observed"
            print(name, {key: target[key] for key in keys}, flush=True)
    print(outcome["runs_csv"])


def forecast(folder, arguments):
    """Runs of 512 to 2,048 tokens, and a target of four times the longest."""
    text = "budgets = [4.2e11, 8.4e11, 1.68e12]\ntargets = [{ tokens = 8192 }]"
    show(delphi(folder, "run", write_ladder(folder, "forecast", arguments.model, text)))


def replay(folder, arguments):
    text = "targets = [{ tokens = 2048 }]\nmixtures.german = { german = 1 }"
    show(delphi(folder, "run", write_ladder(folder, "replay", arguments.model, text)))


def sft(folder, arguments):
    """`delphi sft` with its defaults, on requests for a quotation."""
    texts = (json.loads(line)["text"] for line in (folder / "english.jsonl").read_text().splitlines())
    quotes = [[" ".join(part.split()) for part in text.split("\t-- ")] for text in texts if len(text) < 200]
    chats = [
        {"messages": [{"role": "user", "content": f"Quote {author}."}, {"role": "assistant", "content": quote}]}
        for quote, author in (parts for parts in quotes if len(parts) == 2)
    ]
    for name, part in ("chats", chats[:48]), ("held-out", chats[48:64]):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in part))
    options = "--validation", "held-out.jsonl", "--model", arguments.model, "--store", "store"
    print(json.dumps(delphi(folder, "sft", "chats.jsonl", *options), indent=2))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rates, forecast, replay, sft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, help="For the text, the ladder files and the store.")
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 3e-4, 1e-2])
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    write_text(arguments.fortunes, arguments.folder)
    parts[arguments.part](arguments.folder.resolve(), arguments)
