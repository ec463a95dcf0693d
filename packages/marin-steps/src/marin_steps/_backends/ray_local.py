"""A Ray cluster of this process's own, which nobody else can reach and which reaches nobody."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def private_cluster() -> Iterator[dict[str, Any]]:
    """Gives the options for `ray.init`. By default, Ray would listen on the machine's network address."""
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes Ray use the loopback address.
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with contextlib.ExitStack() as stack:
        stack.callback(_read_authentication_again)
        for name, value in variables.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        _read_authentication_again()
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even without a dashboard and with statistics off, this process would ask the clouds' metadata servers.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        yield {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _read_authentication_again() -> None:
    """Ray keeps what it first found in the environment."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
