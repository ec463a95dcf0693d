"""One of the two processes of test_sharding.py: python one_host.py COORDINATOR RANK FOLDER."""

import json
import sys
from dataclasses import replace

from marin_train import AdamH, MeshConfig, initialize_distributed, train
from toy_data import CONFIG, toy_data

# At high rates and a tiny epsilon, a difference in rounding grows a thousandfold in a dozen steps.
GENTLE = replace(CONFIG, optimizer=AdamH(0.005, 0.001, epsilon=1e-3))

if __name__ == "__main__":
    coordinator, rank, folder = sys.argv[1:]
    initialize_distributed(coordinator, 2, int(rank))
    data, records = toy_data(), []
    result = train(replace(GENTLE, mesh=MeshConfig(fsdp=2)), data, folder, callback=records.append, progress=False)
    rows = [row for span in data.reads for row in range(*span)]
    print(json.dumps({"rows": rows, "loss": result.evaluation.loss, "callbacks": len(records)}))
