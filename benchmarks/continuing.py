"""Continued training of a real model on two cores: the rates, the forgetting, the forecast, and a fine-tuning.

The text is that of Debian's fortunes, fortunes-de and fortunes-it. docs/continuing.md has the results.
"""

import argparse
import itertools
import json
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

from marin_data import validation_set
from marin_steps import InProcess
from marin_train import AdamH, WarmupStableDecay

from experiments.runs import Corpus, Lab, Mixture, Numerics, Run, Scoring, Source, Tokenizer
from experiments.runs.recipes import RecipeChoice
from experiments.runs.saved_model import find_model
from experiments.workflow.file import read_ladder
from experiments.workflow.running import run_workflow
from experiments.workflow.walk import Workflow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {"english": "people", "german": "de/zitate", "italian": "it/italia"}
LADDER = f"""
init = "{MODEL}"
validation = ["german", "english"]
validation_rows = 16
recipe = {{ seq_len = 64, overrides = {{ min_batch = 2 }} }}
sources.german = {{ path = "german.jsonl", validation_share = 0.1 }}
sources.english = {{ path = "english.jsonl", validation_share = 0.1 }}
mixtures.replay = {{ german = 3, english = 1 }}
"""
IN_TRANSFORMERS = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).float()
for name, segments in json.load(sys.stdin).items():
    ids = [torch.tensor([each]) for each in segments if len(each) > 1]
    with torch.no_grad():
        nats = sum(float(model(each, labels=each).loss) * (each.numel() - 1) for each in ids)
    print("transformers", name, nats / sum(each.numel() - 1 for each in ids))
"""


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_text(fortunes, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in FILES.items():
        texts = [text.strip() for text in (fortunes / file).read_text("utf-8", "replace").split("\n%\n")]
        write_lines(folder / f"{name}.jsonl", ({"text": text} for text in texts if text))


def lab_in(folder):
    return Lab(f"{folder}/store", backend=InProcess())


def corpus_of(folder, names, tokenizer=None):
    return Corpus({name: Source(path=f"{folder}/{name}.jsonl", validation_share=0.1) for name in names}, tokenizer)


def show(label, scores):
    print(label, {name: round(score.bits_per_byte, 4) for name, score in scores.sources.items()}, flush=True)


def rates(folder, arguments):
    """On Italian, so that the German of the other measurements has no say in the defaults."""
    base, lab = find_model(MODEL), lab_in(folder)
    data = Mixture(corpus_of(folder, ["italian", "english"], Tokenizer(path=base.folder)), {"italian": 1})
    options = {"batch_size": 4, "seq_len": 64, "numerics": Numerics("float32"), "init": base}
    for rate in 1e-4, 3e-4, 1e-3, 3e-3:
        optimizer = AdamH(rate, 0.3 * rate, beta2=0.99, schedule=WarmupStableDecay(0.1, 0.4))
        run = Run(data, None, optimizer, 4096, **options)
        show(rate, lab.measure([run], Scoring(["italian", "english"], rows=16))[0].scores)


def small(folder, arguments):
    """Multiples of the default rates on a small base, and a run in two parts against the same in one."""
    lab, corpus = lab_in(folder), corpus_of(folder, ["italian", "german"])
    scoring, recipe = Scoring(["italian", "german"], rows=256), RecipeChoice().recipe(corpus.vocab_size)
    base, whole = (recipe.run(Mixture(corpus, {"german": 1}), recipe.sized(32, tokens)) for tokens in (5e5, 1e6))
    onward = RecipeChoice().from_base(base)
    runs = {"base": base, "one long run": whole, "continued": onward.run(base.data, onward.sized(32, 5e5))}
    default = onward.run(Mixture(corpus, {"italian": 1}), onward.sized(32, 1e5))
    for times in 0.25, 0.5, 1, 2, 4:
        own = default.optimizer
        optimizer = replace(own, learning_rate=times * own.learning_rate, adam_lr=times * own.adam_lr)
        runs[f"{times} times the default rates"] = replace(default, optimizer=optimizer)
    print(base.params, "parameters")
    for label, measured in zip(runs, lab.measure(runs.values(), scoring), strict=True):
        show(label, measured.scores)


def ladder(folder, arguments):
    """Runs of 384 to 1,536 tokens forecast one of 6,144. Then the longest of them is trained again without replay."""
    for questions in (
        "budgets = [3.15e11, 6.3e11, 1.26e12]\ntargets = [{ tokens = 6144 }]",
        "targets = [{ tokens = 1536 }]\nmixtures.only_german = { german = 1 }",
    ):
        (folder / "LADDER.toml").write_text(LADDER + questions)
        outcome = run_workflow(Workflow(read_ladder(folder / "LADDER.toml"), lab_in(folder)))
        print("\n".join(outcome.lines()), flush=True)

    lab, variant, segments = outcome.workflow.lab, outcome.progress.state.variants[0], {}
    before = lab.result(lab.scores_before(variant.any_run(), variant.scoring))
    for name, cache in variant.data.corpus.caches.items():
        print("before", name, before.sources[name].loss, flush=True)
        left_out = variant.scoring.left_out[name]
        batch = validation_set(lab.runner.path(cache), 64, held_out=True, max_rows=16, leave_out=left_out).rows(0, 16)
        segments[name] = [
            tokens[ids == segment].tolist()
            for tokens, ids in zip(batch.tokens, batch.segment_ids, strict=True)
            for segment, _ in itertools.groupby(ids[ids >= 0])
        ]
    command = arguments.python, "-c", IN_TRANSFORMERS, find_model(MODEL).folder
    subprocess.run(command, input=json.dumps(segments), text=True, check=True)


def sft(folder, arguments):
    """`delphi sft` with its defaults, on requests for a quotation."""
    texts = (json.loads(line)["text"] for line in (folder / "english.jsonl").read_text().splitlines())
    quotes = [[" ".join(part.split()) for part in text.split("\t-- ")] for text in texts if len(text) < 200]
    chats = [
        {"messages": [{"role": "user", "content": f"Quote {author}."}, {"role": "assistant", "content": quote}]}
        for quote, author in (parts for parts in quotes if len(parts) == 2)
    ]
    write_lines(folder / "chats.jsonl", chats[:48])
    write_lines(folder / "held-out.jsonl", chats[48:64])
    options = "--validation", "held-out.jsonl", "--model", MODEL, "--store", "store"
    subprocess.run(
        [Path(sysconfig.get_path("scripts"), "delphi"), "sft", "chats.jsonl", *options], cwd=folder, check=True
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rates, small, ladder, sft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, help="For the text and the store.")
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--python", default=sys.executable, help="One that has torch and transformers.")
    arguments = parser.parse_args()
    write_text(arguments.fortunes, arguments.folder)
    parts[arguments.part](arguments.folder.resolve(), arguments)
