import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import settings
from miniature import Miniature
from same_runs import FEW_STEPS, TARGET

# Left to themselves, libtpu and the AWS clients look for a cloud's metadata server.
os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ.pop("MARIN_PREFIX", None)
# A shell makes its background jobs ignore Ctrl-C, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_configure(config):
    """The tests start many workers, and each would compile the same few shapes."""
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache.name)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The miniature ladder, run once from an empty store. Tests only read it."""
    ladder = Miniature(tmp_path_factory.mktemp("undisturbed"))
    ladder.outcome = ladder.run()
    return ladder


@pytest.fixture
def finished(undisturbed, tmp_path):
    """A copy of it, in another place, to change."""
    ladder = Miniature(shutil.copytree(undisturbed.folder, tmp_path / "moved"))
    ladder.outcome = undisturbed.outcome
    return ladder


@pytest.fixture(scope="session")
def with_few_steps(undisturbed, tmp_path_factory):
    """The same, with the target that the tests on clusters give to two hosts."""
    ladder = Miniature(shutil.copytree(undisturbed.folder, tmp_path_factory.mktemp("few") / "steps"))
    for folder in *ladder.store.glob(f"{TARGET}*"), *ladder.store.glob(f"{TARGET}*".replace("runs", "scores")):
        shutil.rmtree(folder)
    ladder.edit("[5e9]", f"[{{ {FEW_STEPS} }}]")
    ladder.run()
    return ladder


@pytest.fixture
def fresh(tmp_path):
    return Miniature(tmp_path)
