import pytest
from golden import CASES
from hypothesis import HealthCheck, settings
from marin_sft import ChatEncoder, prepare_tokenizer
from small_tokenizers import STYLES, save

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A prepared tokenizer of each style."""
    root = tmp_path_factory.mktemp("tokenizers")
    for style, build in STYLES.items():
        prepare_tokenizer(save(build(), root / "base" / style), root / style)
    return {style: root / style for style in STYLES}


@pytest.fixture(scope="session")
def encoders(folders):
    return {style: ChatEncoder(folder) for style, folder in folders.items()}


@pytest.fixture(scope="session")
def encoder(encoders):
    return encoders["llama-3"]


@pytest.fixture(scope="session")
def delphi_cases():
    return CASES
