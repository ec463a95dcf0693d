"""One of the two processes of test_sharding.py: python one_host.py COORDINATOR RANK FOLDER."""

import json
import sys
from dataclasses import replace

from marin_train import MeshConfig, initialize_distributed, train
from toy_data import CONFIG, toy_data

coordinator, rank, folder = sys.argv[1:]
initialize_distributed(coordinator, 2, int(rank))
data, records = toy_data(), []
result = train(replace(CONFIG, mesh=MeshConfig(fsdp=2)), data, folder, callback=records.append, progress=False)
rows = [row for span in data.reads for row in range(*span)]
print(json.dumps({"rows": rows, "loss": result.evaluation.loss, "callbacks": len(records)}))
