"""Runs in a bucket of a real MinIO on loopback, under each way that users give their AWS settings."""

import hashlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from marin_train import CheckpointConfig, TrainError, load_hf, load_model, save_hf
from marin_train._s3 import s3_settings
from test_checkpoint import assert_same, names, restore, save
from test_resume import assert_identical, finish, stop_at, unbroken  # noqa: F401
from toy_data import CONFIG

pytestmark = pytest.mark.full

USER, PASSWORD, REGION = "test-user", "test-password", "eu-north-1"
KEYS = f"aws_access_key_id = {USER}\naws_secret_access_key = {PASSWORD}\n"
ONLY_ONE = CheckpointConfig(every_steps=1, keep=1)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """It refuses a request that is signed for any other region than its own."""
    s3fs = pytest.importorskip("s3fs")
    if shutil.which("minio") is None:
        pytest.skip("needs minio on the PATH")
    home = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "SITE_REGION": REGION, "UPDATE": "off", "BROWSER": "off"}
    command = [
        "minio",
        "server",
        "--quiet",
        "--certs-dir",
        home / "certs",
        "--address",
        f"{host}:{port}",
        home / "data",
    ]
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_listening(host, port):
                time.sleep(0.1)
            url = f"http://{host}:{port}"
            s3fs.S3FileSystem(key=USER, secret=PASSWORD, endpoint_url=url).mkdir("runs", region_name=REGION)
            yield url
        finally:
            server.kill()


def is_listening(*address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


@pytest.fixture
def configure(monkeypatch, tmp_path, endpoint):
    import s3fs

    def configure(config="", credentials="", **variables):
        (tmp_path / ".aws").mkdir(exist_ok=True)
        (tmp_path / ".aws/config").write_text(config)
        (tmp_path / ".aws/credentials").write_text(credentials)
        for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path))
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)

    yield configure
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(configure, endpoint):
    return configure(ENDPOINT_URL=endpoint, ACCESS_KEY_ID=USER, SECRET_ACCESS_KEY=PASSWORD, DEFAULT_REGION=REGION)


def assert_saves_and_restores(name):
    save(f"s3://runs/{name}", [1, 2], ONLY_ONE)
    assert restore(f"s3://runs/{name}") == 2


def test_a_run_resumes_to_the_same_bytes_and_exports(tmp_path, unbroken, bucket, caplog):  # noqa: F811
    stop_at(8, "s3://runs/whole")
    bucket.rm_file("runs/whole/checkpoints/step-00000008/arrays/model.head/c.0.0")
    assert finish("s3://runs/whole") == 4 * CONFIG.batch_size
    assert "step-00000008 is damaged" in caplog.text
    bucket.get("runs/whole/", f"{tmp_path}/copy/", recursive=True)
    assert names(tmp_path / "copy") == ["final-00000012", "step-00000004"]
    assert_identical(tmp_path / "copy", unbroken)
    for _ in range(2):
        save_hf(load_model("s3://runs/whole"), "s3://runs/export")
    assert_same(load_hf("s3://runs/export").layers, load_model(unbroken).layers)


def test_retention_touches_no_other_run(bucket):
    for name in ("a1", "a[1]", "a::v2", "a"):
        save(f"s3://runs/{name}", [1], ONLY_ONE)
    for name in ("a[1]", "a::v2", "a"):
        save(f"s3://runs/{name}", [2], ONLY_ONE)
        assert bucket.ls(f"runs/{name}/checkpoints") == [f"runs/{name}/checkpoints/step-00000002"]
    assert restore("s3://runs/a1") == 1


def test_a_named_profile_with_its_endpoint_in_the_config_file(configure, endpoint):
    decoy = "[default]\naws_access_key_id = other\naws_secret_access_key = other\n"
    configure(f"[profile lab]\nregion = {REGION}\nendpoint_url = {endpoint}\n", f"{decoy}[lab]\n{KEYS}", PROFILE="lab")
    assert_saves_and_restores("profile")


def test_a_bucket_in_another_region_than_the_configured_one(configure, endpoint):
    configure(f"[default]\nregion = us-west-2\nendpoint_url = {endpoint}\n{KEYS}")
    assert_saves_and_restores("region")


def test_keys_from_a_program(configure, endpoint, tmp_path):
    keys = {"Version": 1, "AccessKeyId": USER, "SecretAccessKey": PASSWORD}
    (tmp_path / "keys.py").write_text(f"print({json.dumps(keys)!r})")
    program = f"credential_process = {sys.executable} {tmp_path / 'keys.py'}\n"
    configure(f"[default]\nregion = {REGION}\n{program}", ENDPOINT_URL_S3=endpoint)
    assert_saves_and_restores("process")


def test_single_sign_on(configure, endpoint, tmp_path, monkeypatch):
    """The portal is a stand-in. The temporary keys that it hands out are MinIO's own."""
    import botocore.session

    sts = botocore.session.Session().create_client("sts", REGION, None, False, None, endpoint, USER, PASSWORD)
    role = sts.assume_role(RoleArn="arn:aws:iam::000000000000:role/lab", RoleSessionName="lab")["Credentials"]
    keys = {name[0].lower() + name[1:]: value for name, value in role.items()}
    keys["expiration"] = round(1000 * keys["expiration"].timestamp())

    class Portal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"roleCredentials": keys}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Portal) as portal:
        start = f"http://127.0.0.1:{portal.server_port}"
        (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
        token = {"accessToken": "signed-in", "expiresAt": "2999-01-01T00:00:00Z"}
        (cache / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(token))
        monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
        sso = f"sso_start_url = {start}\nsso_region = {REGION}\nsso_account_id = 0\nsso_role_name = lab\n"
        configure(f"[default]\nregion = {REGION}\nendpoint_url = {endpoint}\n{sso}", ENDPOINT_URL_SSO=start)
        threading.Thread(target=portal.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert_saves_and_restores("sso")
        finally:
            portal.shutdown()


@pytest.mark.parametrize(("name", "password"), [("absent", PASSWORD), ("runs", "wrong"), ("runs", None)])
def test_a_bucket_that_cannot_be_used_is_refused_before_training(configure, endpoint, name, password):
    keys = {"ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": password} if password else {}
    configure(ENDPOINT_URL=endpoint, DEFAULT_REGION=REGION, **keys)
    with pytest.raises(TrainError, match=f"Cannot use s3://{name}/x.*credentials"):
        finish(f"s3://{name}/x", should_stop=lambda: pytest.fail("training began"))


def test_at_amazon_the_buckets_own_region_is_given_and_no_endpoint():
    class Amazon:
        meta = SimpleNamespace(endpoint_url="https://s3.us-west-2.amazonaws.com", region_name="us-west-2")
        s3 = SimpleNamespace(meta=meta, _get_credentials=lambda: None)

        def call_s3(self, method, Bucket):
            return {"ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": REGION}}}

    assert s3_settings(Amazon(), "runs") == {"aws_region": REGION, "aws_credentials": {"type": "anonymous"}}
