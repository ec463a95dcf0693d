"""Whether a server answers at all. Where a firewall drops what they send, some clients wait for ever."""

import contextlib
import threading
import time

from marin_steps._files import RemoteFiles, is_local

_PATIENCE_SECONDS = 20.0
_MEMORY_SECONDS = 120.0

_asked: dict[str, tuple[float, threading.Thread]] = {}
_lock = threading.Lock()


def require_answer(location: str) -> None:
    """Raises TimeoutError if the server is silent. An error is an answer, and one question serves for a while."""
    if is_local(location):
        return
    scheme, _, rest = location.partition("://")
    server = scheme if scheme == "hf" else f"{scheme}://{rest.partition('/')[0]}"
    with _lock:
        if server not in _asked or time.monotonic() > _asked[server][0] + _MEMORY_SECONDS:
            question = threading.Thread(target=_ask, args=[RemoteFiles(location), location], daemon=True)
            question.start()
            _asked[server] = time.monotonic(), question
        began, question = _asked[server]
    question.join(max(0.0, began + _PATIENCE_SECONDS - time.monotonic()))
    if question.is_alive():
        raise TimeoutError(f"no answer in {_PATIENCE_SECONDS:g} s")


def _ask(files: RemoteFiles, location: str) -> None:
    with contextlib.suppress(Exception):
        files.info(location)
