"""The AWS settings as s3fs has resolved them, in tensorstore's terms.

Left to itself, tensorstore misses SSO, `endpoint_url` in ~/.aws/config, and a bucket in another region.
"""

import hashlib
import re
import threading
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fsspec.asyn import sync

_AMAZONS_OWN = re.compile(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com")
_writing = threading.Lock()


def s3_settings(fs: Any, bucket: str) -> dict[str, Any]:
    """Keys for a kvstore's spec. Credentials expire, so a spec is made anew for each use."""
    settings = {"aws_region": _region(fs, bucket), "aws_credentials": _credentials(fs)}
    endpoint = fs.s3.meta.endpoint_url.rstrip("/")
    return settings if _AMAZONS_OWN.fullmatch(endpoint) else settings | {"endpoint": endpoint}


@cache
def _region(fs: Any, bucket: str) -> str:
    """The bucket's own, where the server tells it. s3fs follows a redirect to that region, and tensorstore does not."""
    try:
        answer = fs.call_s3("head_bucket", Bucket=bucket)
    except OSError as refusal:  # A refusal names the region too.
        answer = getattr(refusal.__cause__, "response", None) or {}
    told = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
    configured = fs.s3.meta.region_name
    return str(told or ("us-east-1" if configured in (None, "aws-global") else configured))


def _credentials(fs: Any) -> dict[str, str]:
    """A spec cannot hold keys. It can name the environment, or a file of profiles."""
    source = fs.s3._get_credentials()
    if source is None:
        return {"type": "anonymous"}
    keys = sync(fs.loop, source.get_frozen_credentials)
    if source.method == "env":
        return {"type": "environment"}
    values = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key, "session_token": keys.token}
    profile = "[default]\n" + "".join(f"aws_{name} = {value}\n" for name, value in values.items() if value)
    with _writing:
        folder = Path(_secret_folder().name)
        file = folder / hashlib.sha256(profile.encode()).hexdigest()  # tensorstore remembers keys by the file's name.
        if not file.exists():
            (folder / "empty").touch()
            file.write_text(profile)
    return {"type": "profile", "profile": "default", "credentials_file": str(file), "config_file": f"{folder}/empty"}


@cache
def _secret_folder() -> TemporaryDirectory[str]:
    """Only this user can open it, and it goes when the process ends."""
    return TemporaryDirectory(prefix="marin-train-aws-")
