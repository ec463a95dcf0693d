"""Turns a path or URL into what fsspec and tensorstore each need to reach it."""

import os
import shutil
from typing import Any

import fsspec
import tensorstore as ts

from marin_train._errors import TrainError

Location = str | os.PathLike[str]

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hub"}


def missing_extra(purpose: str, extra: str) -> TrainError:
    return TrainError(
        f'{purpose} needs the "{extra}" extra. From a clone, run: pip install "./packages/marin-train[{extra}]"'
    )


def filesystem(location: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """The filesystem that holds `location`, and the path inside it."""
    url = os.fspath(location)
    scheme, _ = fsspec.core.split_protocol(url)
    # Other processes write the same folders, so a remembered listing would be wrong.
    options = {"auto_mkdir": True} if scheme in (None, "file") else {"use_listings_cache": False}
    try:
        fs, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        if scheme in _EXTRAS and isinstance(error, ImportError):
            raise missing_extra(f"Reaching {url}", _EXTRAS[scheme]) from error
        raise TrainError(f"Cannot reach {url}: {error}") from error
    return fs, path


def kvstore(folder: Location) -> dict[str, Any]:
    """The tensorstore spec of a local, `s3://` or `gs://` folder."""
    url = os.fspath(folder)
    scheme, rest = fsspec.core.split_protocol(url)
    if scheme in (None, "file"):
        return {"driver": "file", "path": os.path.realpath(filesystem(url)[1]) + "/"}  # It refuses "a//b".
    bucket, _, path = (rest.rstrip("/") + "/").partition("/")
    if scheme in ("gs", "gcs"):
        return {"driver": "gcs", "bucket": bucket, "path": path}
    if scheme == "s3":
        return {"driver": "s3", "bucket": bucket, "path": path, **_s3_settings()}
    raise TrainError(f'Checkpoints cannot be kept at {url}: "{scheme}" is not supported. Use a path, s3:// or gs://.')


def remove(folder: Location) -> None:
    """Deletes a local, `s3://` or `gs://` folder, if it exists."""
    spec = kvstore(folder)
    if spec["driver"] != "file":  # fsspec would read run[12] as a pattern here, and delete from run1.
        ts.KvStore.open(spec).result().delete_range(ts.KvStore.KeyRange()).result()
    elif os.path.isdir(spec["path"]):
        shutil.rmtree(spec["path"])


def _s3_settings() -> dict[str, Any]:
    """What boto, and so s3fs, takes from the environment but tensorstore must be told."""
    settings: dict[str, Any] = {}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        settings |= {"endpoint": endpoint.rstrip("/"), "aws_region": "us-east-1"}
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        settings["aws_region"] = region
    if "AWS_ACCESS_KEY_ID" in os.environ:
        settings["aws_credentials"] = {"type": "environment"}
    return settings
