"""How the hosts of one run agree. With a single host, both functions return at once."""

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

_BARRIER_TIMEOUT_MS = 60 * 60 * 1000


def on_any_host(*flags: bool) -> list[bool]:
    """For each flag, whether some host set it. Every host must call this, from its training thread."""
    if jax.process_count() == 1:
        return list(flags)
    return [bool(flag) for flag in multihost_utils.process_allgather(np.array(flags)).any(axis=0)]


def wait_for_all_hosts(name: str) -> None:
    """A barrier that uses no device, so that a background thread can wait at it while training goes on."""
    if (client := distributed.global_state.client) is not None and jax.process_count() > 1:
        client.wait_at_barrier(f"marin-train/{name}", _BARRIER_TIMEOUT_MS)
