"""Finding a machine's hardware, on folders that are laid out as /dev and /sys are."""

import contextlib
import errno
import os
import sys

import pytest
from marin_steps import Resources, StepError
from marin_steps._backends import machine, tpu
from marin_steps._engine.backend import variables
from toys import save


def test_gpus_are_counted_on_linux_and_under_wsl(tmp_path):
    save(tmp_path / "linux", dict.fromkeys(["dev/nvidia0", "dev/nvidia12", "dev/nvidiactl", "dev/nvidia-uvm"], ""))
    listing = "GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-1)\nGPU 1: NVIDIA RTX A6000 (UUID: GPU-2)"
    save(tmp_path / "wsl", {"dev/dxg": "", "usr/lib/wsl/lib/nvidia-smi": f"#!/bin/sh\necho '{listing}'"})
    (tmp_path / "wsl/usr/lib/wsl/lib/nvidia-smi").chmod(0o755)
    assert [machine.count_gpus(f"{tmp_path}/{root}") for root in ("linux", "wsl", "bare")] == [2, 2, 0]


@pytest.mark.parametrize(
    ("listed", "visible"),
    [(None, "0 1 2"), ("", ""), ("-1", ""), ("NoDevFiles", ""), ("2, 0,-1,1", "2 0"), ("GPU-a1,MIG-b", "GPU-a1 MIG-b")],
)
def test_only_the_gpus_that_cuda_would_show_are_used(listed, visible):
    env = {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}
    assert machine.visible_gpus(3, env) == tuple(visible.split())


def test_another_card_under_vfio_is_no_tpu(tmp_path):
    vendors = {
        f"sys/kernel/iommu_groups/{group}/devices/a/vendor": text for group, text in enumerate(["0x1ae0", "0x8"])
    }
    save(tmp_path, vendors | dict.fromkeys(["dev/vfio/0", "dev/vfio/1", "dev/vfio/vfio"], ""))
    assert tpu.chips(str(tmp_path)) == [f"{tmp_path}/dev/vfio/0"]


def test_a_step_waits_until_the_last_one_has_let_go_of_the_chips(monkeypatch):
    answers, real_open = [errno.EBUSY, errno.EBUSY, None, errno.EACCES], os.open

    def open_chip(path, flags):
        if number := answers.pop(0):
            raise OSError(number, os.strerror(number))
        return real_open(os.devnull, flags)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_chip)
        tpu.wait_for_release(["/dev/accel0", "/dev/accel1"])
    assert not answers


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux pins workers.")
def test_runners_that_know_nothing_of_each_other_take_different_cores():
    cores = tuple(os.getpid() * 10 + each for each in range(3))  # No real worker claims these.
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        assert machine.claim_cores(cores, 2, first) == [cores[0], cores[1]]
        assert machine.claim_cores(cores, 2, second) == [cores[2], cores[0]]
        first.close()
        assert machine.claim_cores(cores, 2, first) == [cores[0], cores[1]]


def test_a_step_sees_no_gpu_that_it_did_not_ask_for_and_its_own_memory_setting_wins():
    assert variables(None, Resources()) == {"CUDA_VISIBLE_DEVICES": ""}
    assert variables(None, Resources(gpus=2)) == {}
    for name in "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        assert {*filter(None, variables({name: "0.1"}, Resources(gpus=0.5)).values())} == {"0.1"}


@pytest.mark.parametrize("gpus", [1.5, -0.5, 0.001, "1", True, float("nan")])
def test_what_is_neither_a_count_nor_a_share_of_gpus_is_refused(gpus):
    with pytest.raises(StepError, match="a share of one GPU"):
        Resources(gpus=gpus)
