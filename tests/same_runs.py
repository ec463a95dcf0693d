"""Comparing the miniature ladder's runs on a cluster with those of one machine."""

import pytest

TARGET = "runs/d8-t237"
# Two hosts take 40 ms to agree on a step, so their target takes few.
FEW_STEPS = "flops = 5e9, batch_size = 64"


def assert_same_batches_and_losses(records, local):
    there, here = (
        {each["name"]: each["result"]["fields"] for each in own if each["name"].startswith(("runs/", "scores/"))}
        for own in (records, local.records().values())
    )
    assert there.keys() == here.keys()
    for name in (name for name in there if name.startswith("runs/")):
        assert there[name]["rows_identity"] == here[name]["rows_identity"], name
        # The target's batch is split in another way, and training amplifies the rounding of that sum.
        tolerance, scores = 0.02 if name.startswith(TARGET) else 1e-6, name.replace("runs/", "scores/")
        assert there[scores]["loss"] == pytest.approx(here[scores]["loss"], rel=tolerance), name
