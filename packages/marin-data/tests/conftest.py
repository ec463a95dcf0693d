import os
import subprocess
import sys

import pytest
from corpora import build, numbered, save_tokenizer, write
from hub_server import serving_hub
from hypothesis import HealthCheck, settings
from marin_data import TokenizeConfig, tokenize

# Left to themselves, the AWS clients look for a cloud's metadata server.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """Three sources of several shards each, with a tenth of their documents held out."""
    return {
        name: build(tmp_path_factory.mktemp(name), numbered(name, count), validation_share=0.1, shard_bytes=4000)
        for name, count in [("books", 150), ("code", 60), ("wiki", 300)]
    }


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(*paths, **settings):
        return tokenize(TokenizeConfig(paths, tmp_path / "cache", tokenizer, validation_share=0, **settings))

    return read


@pytest.fixture
def run_with_torch(tmp_path):
    """Runs a script in an interpreter that has PyTorch, lending it this one's packages."""
    if not (python := os.environ.get("TRANSFORMERS_PYTHON")):
        pytest.skip("TRANSFORMERS_PYTHON does not name an interpreter that has PyTorch")
    version = subprocess.check_output([python, "-c", "import sys; print(sys.implementation.cache_tag)"], text=True)
    if version.strip() != sys.implementation.cache_tag:
        pytest.skip("TRANSFORMERS_PYTHON is another version of Python, and cannot borrow this one's packages")

    def run(code):
        script = write(tmp_path / "script.py", f"import sys\nsys.path += {sys.path!r}\n{code}".encode())
        done = subprocess.run([python, script], capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants, file_download

    with serving_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # Before 1.0, the second keeps a copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
