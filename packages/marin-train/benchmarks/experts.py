"""Times a forward and backward pass with 8 experts and with 32, of which a token uses two, in turns.

python benchmarks/experts.py [--width 256] [--rows 16] [--cpu-time]
"""

import argparse
import time
from statistics import median

import jax
import numpy as np
from marin_train import AdamW, MoeConfig, TrainConfig, init_model
from marin_train._model.batch import Batch
from marin_train._training.loss import loss_gradient_and_metrics
from marin_train._training.plan import make_plan

VOCAB, SEQ_LEN = 256, 256  # A small head, so that the experts are most of the work.


def compiled_pass(experts, width, rows):
    model = MoeConfig(VOCAB, width, 1, num_heads=2, head_dim=width // 2, mlp_dim=4 * width, experts=experts)
    plan = make_plan(TrainConfig(model, AdamW(0), rows, steps=1), SEQ_LEN, jax.devices()[:1])
    tokens = np.random.default_rng(0).integers(VOCAB, size=(rows, SEQ_LEN), dtype=np.int32)
    arguments = init_model(model), Batch(tokens, tokens, np.ones(tokens.shape, np.float32), np.zeros_like(tokens))
    gradient = jax.jit(
        lambda model, batch: loss_gradient_and_metrics(model, batch, np.float32(0), plan),
        compiler_options=plan.compiler_options,
    )
    jax.block_until_ready(gradient(*arguments))
    return lambda: jax.block_until_ready(gradient(*arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rows", type=int, default=16, help=f"of {SEQ_LEN} tokens")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; pin it to one core with taskset")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    def seconds(run):
        started = clock()
        run()
        return clock() - started

    passes = [compiled_pass(experts, arguments.width, arguments.rows) for experts in (8, 32)]
    few, many = np.transpose([[seconds(run) for run in passes] for _ in range(arguments.turns)])
    print(f"8 experts: {median(few) * 1e3:.1f} ms. 32 experts: {median(many) * 1e3:.1f} ms.")
    print(f"The median ratio is {median(many / few):.2f}.")


if __name__ == "__main__":
    main()
