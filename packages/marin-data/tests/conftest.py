import os

import pytest
from corpora import build, numbered, save_tokenizer
from hub_server import serving_hub
from hypothesis import HealthCheck, settings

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
def hub(monkeypatch):
    from huggingface_hub import constants

    with serving_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
