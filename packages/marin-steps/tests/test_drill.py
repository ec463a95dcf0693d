import shutil
import subprocess
import sys

import pytest
from drill import KINDS
from toys import TESTS


def drill(*options, wrapper=()):
    command = [*wrapper, sys.executable, TESTS / "drill.py", *options]
    report = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert report.returncode == 0, report.stderr
    return {kind: int(count) for kind, count in (line.split(": ") for line in report.stdout.splitlines())}


def test_after_any_fault_the_artifacts_are_those_of_an_undisturbed_run():
    struck = drill("--seeds", "8")
    # In a race, the other runner may leave the doomed one too little to do to reach its end.
    assert all(struck[kind] for kind in KINDS if kind != "race and kill"), struck


@pytest.mark.full
def test_the_same_on_a_disk_that_really_fills(tmp_path):
    # The mount exists only for the drill's own processes, and ends with them.
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("This machine does not let a process mount a small file system of its own.")
    assert drill("--first", "10", "--seeds", "10", "--small-disk", tmp_path, wrapper=mounted)["fill disk"]
