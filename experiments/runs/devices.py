"""Starting JAX on the hardware that the running step was given."""

import contextlib

from marin_steps import current_step

_MOST_CPU_DEVICES = 4


def claim_devices(cpu_devices: int) -> None:
    import jax
    from marin_train import initialize_distributed

    here = current_step()
    if here.coordinator:
        initialize_distributed(here.coordinator, here.hosts, here.rank)
        return
    with contextlib.suppress(RuntimeError):  # JAX has started in this process, and keeps its devices.
        jax.config.update("jax_num_cpu_devices", min(cpu_devices, _MOST_CPU_DEVICES))
