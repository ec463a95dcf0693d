import os
import socket
import uuid

import pytest
from hypothesis import HealthCheck, settings
from marin_steps import StepRunner

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("MARIN_PREFIX", None)


@pytest.fixture(scope="session")
def s3_server():
    server_module = pytest.importorskip("moto.server")
    s3fs = pytest.importorskip("s3fs")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = server_module.ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem().mkdir("bucket")
        yield env
    server.stop()


@pytest.fixture
def s3_prefix(s3_server):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.full)])
def any_prefix(request, tmp_path):
    return str(tmp_path / "store") if request.param == "local" else request.getfixturevalue("s3_prefix")


@pytest.fixture
def runner(tmp_path):
    return StepRunner(tmp_path / "store", progress=False)
