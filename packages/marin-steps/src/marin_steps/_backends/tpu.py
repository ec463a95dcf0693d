"""All that this package knows of TPUs: their device files, and Ray's names for a slice."""

import errno
import glob
import os
import time
from pathlib import Path

# Ray gives these labels to each node that it finds on a TPU VM or on GKE.
SLICE = "ray.io/tpu-slice-name"
SLICE_TYPE = "ray.io/tpu-pod-type"
PLACE_IN_SLICE = "ray.io/tpu-worker-id"

_GOOGLE = "0x1ae0"
_RELEASE_SECONDS = 120.0


def head_resource(slice_type: str) -> str:
    """Only a slice's first host has it. To ask for it is to ask an autoscaler for one whole slice."""
    return f"TPU-{slice_type}-head"


def chips(root: str = "") -> list[str]:
    """The device files. Up to v4 they are /dev/accel*, and later they share /dev/vfio with other kinds of card."""

    def is_tpu(group: str) -> bool:
        vendors = glob.glob(f"{root}/sys/kernel/iommu_groups/{os.path.basename(group)}/devices/*/vendor")
        return any(Path(vendor).read_text().strip() == _GOOGLE for vendor in vendors)

    return glob.glob(f"{root}/dev/accel[0-9]*") or list(filter(is_tpu, glob.glob(f"{root}/dev/vfio/[0-9]*")))


def wait_for_release(devices: list[str]) -> None:
    """The kernel holds a killed process's chips for a while longer, and libtpu tries to open each only once."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    for device in devices:
        while _is_busy(device) and time.monotonic() < deadline:
            time.sleep(0.1)


def _is_busy(device: str) -> bool:
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def is_busy_error(message: str) -> bool:
    return os.strerror(errno.EBUSY) in message and "/dev/" in message
