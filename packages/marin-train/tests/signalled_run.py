"""Trains the toy model in a process of its own, which sends itself a signal when it reaches a given step.

Arguments: FOLDER SIGNAL, and for a run on two hosts COORDINATOR RANK. Only the last host is signalled.
Each line of standard input starts the run again, and names the step.
"""

import signal
import sys
from dataclasses import replace

from marin_train import CheckpointConfig, MeshConfig, Preempted, initialize_distributed, train
from toy_data import CONFIG, CountingRows

signal.alarm(900)  # A host whose peer has died must not wait for ever.
folder, signal_name, *cluster = sys.argv[1:]
config = replace(CONFIG, checkpoints=CheckpointConfig(every_steps=1))
signalled = True
if cluster:
    initialize_distributed(cluster[0], 2, int(cluster[1]))
    config, signalled = replace(config, mesh=MeshConfig(fsdp=2)), cluster[1] == "1"

for step in map(int, sys.stdin):

    class Rows(CountingRows):
        def rows(self, start, stop, step=step):
            if signalled and start // config.batch_size == step:
                signal.raise_signal(signal.Signals[signal_name])
            return super().rows(start, stop)

    try:
        train(config, Rows(), folder, progress=False)
    except Preempted as error:
        print(error, flush=True)
