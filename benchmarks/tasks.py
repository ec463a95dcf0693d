"""Scores task files here and in lm-eval, and compares each choice's log-likelihood and the CPU seconds.

    LM_EVAL_PYTHON=/path/to/python python benchmarks/tasks.py HuggingFaceTB/SmolLM2-135M arc_easy=arc.jsonl piqa=...

Each argument names one of lm-eval's tasks, whose own prompt it uses, and a JSONL file of rows as that task's data set
has them. Both sides run in float32 on one core. Loading the model is not timed, and our compiling is.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BATCH_SIZE = 16  # lm-eval's.


def ours(name: str, files: dict[str, str]) -> Iterator[dict[str, Any]]:
    from experiments.runs.saved_model import find_model, start_of_text
    from experiments.tasks import Task, read_task
    from experiments.tasks.lengths import encode_items
    from experiments.tasks.scoring import score_items

    saved = find_model(name)
    weights = saved.finished_weights()
    model = weights.load()
    for file in files.values():
        items, start = read_task(Task(file)), time.process_time()
        encoded, _ = encode_items(weights.tokenizer, items, saved.info.context_length, start_of_text(weights))
        scores = [score for item in score_items(model, encoded) for score in item.log_likelihoods]
        yield {"seconds": time.process_time() - start, "scores": scores, "items": len(items)}


def theirs(name: str, files: dict[str, str]) -> Iterator[dict[str, Any]]:
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import __file__ as tasks_module
    from lm_eval.tasks._yaml_loader import load_yaml

    model = HFLM(name, dtype="float32", device="cpu", batch_size=BATCH_SIZE)
    for task_name, file in files.items():
        configs = map(load_yaml, Path(tasks_module).parent.rglob(f"{task_name}.yaml"))
        config = next(config for config in configs if config["task"] == task_name)
        splits = dict.fromkeys(["training_split", "validation_split", "test_split", "fewshot_split"], "train")
        local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": file}}
        task = ConfigurableTask(config=config | splits | local | {"num_fewshot": 0})
        task.build_all_requests()
        start = time.process_time()
        scores = [score for score, _ in model.loglikelihood(task.instances, disable_tqdm=True)]
        yield {"seconds": time.process_time() - start, "scores": scores}


def main(*arguments: str) -> None:
    name, *pairs = (argument for argument in arguments if argument != "--lm-eval")
    files = dict(pair.split("=", 1) for pair in pairs)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if "--lm-eval" in arguments:
        print(json.dumps(list(theirs(name, files))))
        return
    command = [os.environ["LM_EVAL_PYTHON"], __file__, "--lm-eval", *arguments]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1"})
    print(f"{'task':<16}{'items':>6}{'choices':>9}{'largest difference':>20}{'ours, s':>9}{'lm-eval, s':>12}")
    for task, own, other in zip(files, ours(name, files), json.loads(printed.stdout.splitlines()[-1]), strict=True):
        difference = max(abs(a - b) for a, b in zip(own["scores"], other["scores"], strict=True))
        print(
            f"{task:<16}{own['items']:>6}{len(own['scores']):>9}{difference:>20.1e}"
            f"{own['seconds']:>9.1f}{other['seconds']:>12.1f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
