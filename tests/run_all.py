"""Runs each package's tests, and then those of the experiments. Arguments go to pytest, as in `-m full`.

Each suite is a pytest of its own, as it is for someone who has only that package.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NO_TESTS_SELECTED = 5


def run_suite(folder):
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", *sys.argv[1:]]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"== {folder.name if folder != ROOT else 'experiments'}\n{done.stdout}", flush=True)
    return done.returncode


if __name__ == "__main__":
    # The slowest come first, so that the others run beside them.
    suites = [ROOT, *sorted((ROOT / "packages").iterdir(), reverse=True)]
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        statuses = list(pool.map(run_suite, [suite for suite in suites if suite.is_dir()]))
    sys.exit(0 if 0 in statuses and set(statuses) <= {0, NO_TESTS_SELECTED} else 1)
