"""Tells tensorstore what s3fs has made of the AWS settings, so that both reach one server as one user.

tensorstore reads only some of those settings itself: not SSO, nor `endpoint_url` in ~/.aws/config.
"""

import hashlib
import re
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

_AWS_ENDPOINT = re.compile(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com")
_LOCK = threading.Lock()


def s3_settings(fs: Any, bucket: str) -> dict[str, Any]:
    """The keys of a tensorstore spec for `bucket`. They change when the credentials are renewed, so ask anew."""
    settings = {"aws_credentials": _credentials(fs), "aws_region": _region(fs, bucket)}
    endpoint = fs.s3.meta.endpoint_url.rstrip("/")
    return settings if _AWS_ENDPOINT.fullmatch(endpoint) else settings | {"endpoint": endpoint}


@cache
def _region(fs: Any, bucket: str) -> str:
    """The bucket's own region: s3fs follows a server's redirect to it, and tensorstore does not."""
    try:
        response = fs.call_s3("head_bucket", Bucket=bucket)
    except OSError as error:  # A user who may not list the bucket is still told its region.
        response = getattr(error.__cause__, "response", {})
    headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    region = headers.get("x-amz-bucket-region") or fs.s3.meta.region_name
    return "us-east-1" if region in (None, "aws-global") else str(region)


def _credentials(fs: Any) -> dict[str, str]:
    from fsspec.asyn import sync

    if (renewable := fs.s3._get_credentials()) is None:
        return {"type": "anonymous"}
    if renewable.method == "env":
        return {"type": "environment"}
    keys = sync(fs.loop, renewable.get_frozen_credentials)
    profile = f"[default]\naws_access_key_id = {keys.access_key}\naws_secret_access_key = {keys.secret_key}\n"
    profile += f"aws_session_token = {keys.token}\n" if keys.token else ""
    # A spec cannot hold keys, only name a file. tensorstore remembers a file's keys, so new ones take a new name.
    with _LOCK:
        folder = Path(_private_folder().name)
        file, no_config = folder / hashlib.sha256(profile.encode()).hexdigest(), folder / "config"
        if not file.exists():
            no_config.touch()
            file.write_text(profile)
    return {"type": "profile", "profile": "default", "credentials_file": str(file), "config_file": str(no_config)}


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Only this user can read it, and it is deleted when the process ends."""
    return tempfile.TemporaryDirectory(prefix="marin-aws-")
