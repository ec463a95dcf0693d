"""Comparing the miniature ladder's runs on a cluster with those of one machine."""

import pytest

TARGET = "runs/5e09"
# Two hosts take 40 ms to agree on a step, so their target takes few.
FEW_STEPS = "flops = 5e9, batch_size = 64"


def assert_same_batches_and_losses(records, local):
    there, here = (
        {record["name"]: record["result"]["fields"] for record in each}
        for each in (records, local.records("runs").values())
    )
    assert there.keys() == here.keys()
    for name, result in there.items():
        assert result["rows_identity"] == here[name]["rows_identity"], name
        # The target's batch is split in another way, and training amplifies the rounding of that sum.
        expected = pytest.approx(dict(here[name]["scores"]["mapping"]), rel=0.02 if name.startswith(TARGET) else 1e-6)
        assert dict(result["scores"]["mapping"]) == expected, (name, result["scores"], expected)
