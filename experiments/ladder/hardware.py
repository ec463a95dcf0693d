"""From a ladder's hardware settings to a backend, and to what each run asks of it."""

import os

from marin_scaling import CandidateConfig, choose_tpu_slice
from marin_steps import LocalWorkers, Ray, Resources

from experiments.ladder.settings import Hardware, Target

# What `delphi plan` assumes of one core or chip: about 40% of the peak of an H100 and of each TPU.
_FLOPS_PER_SECOND = {"cpu": 2e10, "gpu": 4e14, "v4": 1.1e14, "v5p": 1.8e14, "v5e": 8e13, "v6e": 3.7e14}


def backend_for(hardware: Hardware, targets: list[Target]) -> LocalWorkers | Ray:
    sweep = _platforms(hardware) or "cpu"
    wanted = {sweep, *(_platforms(target) or sweep for target in targets)}
    # Left to itself JAX starts every plugin that is installed, and libtpu then looks for a cloud's metadata server.
    # It would also train on the CPU, with only a warning, where the plugin for the hardware is missing.
    env = {"JAX_PLATFORMS": sweep} if len(wanted) == 1 else {}
    if hardware.ray:
        return Ray(None if hardware.ray == "local" else hardware.ray, env=env)
    return LocalWorkers(hardware.workers, pin=wanted == {"cpu"}, env=env)


def _platforms(settings: Hardware | Target) -> str | None:
    return "tpu,cpu" if settings.tpu else "cuda,cpu" if settings.gpus else None


def local_cores(hardware: Hardware) -> int:
    """The cores that steps share on this machine. A cluster's are not known while planning, so there it is 1."""
    if hardware.ray:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resources_for(
    hardware: Hardware, candidate: CandidateConfig, target: Target | None = None, side_by_side: int | None = None
) -> Resources:
    """A run on CPUs takes one core, or its share of them where only `side_by_side` runs want any."""
    if target and (target.tpu or target.gpus or target.hosts):
        own = {"tpu": target.tpu, "gpus": target.gpus or hardware.gpus, "hosts": target.hosts or hardware.hosts}
        hardware = hardware.model_copy(update=own)
    if hardware.tpu:
        return _slice(hardware.tpu if "-" in hardware.tpu else choose_tpu_slice(candidate, hardware.tpu))
    # Cores split the batch, so more of them than rows would stand idle.
    share = (
        min(local_cores(hardware) // side_by_side, candidate.batch_size) if side_by_side and not hardware.gpus else 1
    )
    return Resources(cpus=hardware.cpus or max(1, share), gpus=hardware.gpus, hosts=hardware.hosts)


def slice_name(resources: Resources) -> str | None:
    return resources.accelerator and resources.accelerator.replace("v5litepod", "v5e")


def seconds_for(flops: float, resources: Resources, hardware: Hardware) -> float:
    if name := slice_name(resources):
        kind, per_host = name.partition("-")[0], resources.tpu_chips
    else:
        kind, per_host = ("gpu", resources.gpus) if resources.gpus else ("cpu", resources.cpus)
    return flops / ((hardware.flops_per_second or _FLOPS_PER_SECOND[kind]) * per_host * resources.hosts)


def _slice(name: str) -> Resources:
    generation, _, size = name.partition("-")
    # The number in the name counts cores on v4 and v5p, two to a chip.
    counts_cores = generation in ("v4", "v5p")
    chips = max(1, int(size) // 2) if counts_cores else int(size)
    per_host = min(chips, 4) if counts_cores or chips > 8 else chips
    # Google Cloud, and so Ray's label, calls v5e "v5litepod".
    return Resources(tpu_chips=per_host, hosts=chips // per_host, accelerator=name.replace("v5e", "v5litepod"))
