import os
import shutil
import uuid

import pytest
import servers
import services
from hypothesis import HealthCheck, settings
from marin_steps import StepRunner
from toys import Signals

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("MARIN_PREFIX", None)


@pytest.fixture(scope="session")
def bucket():
    """On MinIO if that is on the PATH, and otherwise on moto."""
    pytest.importorskip("s3fs")
    if not shutil.which("minio"):
        pytest.importorskip("moto.server")
    with servers.minio_bucket() if shutil.which("minio") else services.s3_bucket() as url:
        yield url


@pytest.fixture
def s3_prefix(bucket):
    return f"{bucket}/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.full)])
def any_prefix(request, tmp_path):
    return str(tmp_path / "store") if request.param == "local" else request.getfixturevalue("s3_prefix")


@pytest.fixture
def runner(tmp_path):
    return StepRunner(tmp_path / "store", progress=False)


@pytest.fixture
def lenient(tmp_path):
    """A runner that serves stale steps, so that a test can read them from the summary."""
    return StepRunner(tmp_path / "store", on_stale="warn", progress=False)


@pytest.fixture
def signals(tmp_path):
    folder = tmp_path / "signals"
    folder.mkdir()
    yield Signals(folder)
    (folder / "go").touch()  # So that a failed test leaves nothing waiting.
