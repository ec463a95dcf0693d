"""What marin-steps costs on steps that do nothing, beside joblib.Memory on the same function.

    python benchmarks/overhead.py [--sizes 1000 10000]

Each figure comes from a fresh process, and covers making the steps, hashing them and running them.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def increment(previous):
    return previous + 1


def write_large_file(output_path):
    with open(f"{output_path}/large", "wb") as file:
        for _ in range(256):
            file.write(bytes(1 << 20))


def chain(store, length, workers=0):
    from marin_steps import InProcess, LocalWorkers, StepRunner, step

    began = time.perf_counter()
    make, tip = step(increment), 0
    for _ in range(length):
        tip = make(tip)
    with LocalWorkers(workers) if workers else InProcess() as backend:
        runner = StepRunner(store, backend, progress=False)
        runner.run([tip])
    assert runner.result(tip) == length
    return time.perf_counter() - began


def joblib_chain(store, length):
    from joblib import Memory

    began = time.perf_counter()
    cached, value = Memory(store, verbose=0).cache(increment), 0
    for _ in range(length):
        value = cached(value)
    assert value == length
    return time.perf_counter() - began


def large_file(store):
    from marin_steps import StepRunner, step

    began = time.perf_counter()
    StepRunner(store, progress=False).run([step(write_large_file)()])
    return time.perf_counter() - began


def in_fresh_process(code, cache):
    # Bytecode is cached as it would be after an ordinary install, but not inside the checkout.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=env))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000])
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as scratch:

        def cold_and_cached(function, *args):
            code = f"import overhead; print(overhead.{function}({tempfile.mkdtemp(dir=scratch)!r}, *{args}))"
            cold, *cached = (in_fresh_process(code, f"{scratch}/bytecode") for _ in range(4))
            return cold, statistics.median(cached)

        def row(label, figures):
            print(f"{label:<44}{figures[0]:>8.2f} s{figures[1]:>8.3f} s", flush=True)

        cold_and_cached("chain", 2, 1)
        code = "import time; t = time.perf_counter(); import marin_steps; print(time.perf_counter() - t)"
        seconds = statistics.median(in_fresh_process(code, f"{scratch}/bytecode") for _ in range(5))
        print(f"import marin_steps: {seconds:.3f} s\n\n{'':<44}{'cold':>10}{'cached':>10}")
        per_step = []
        for size in sizes:
            figures = cold_and_cached("chain", size)
            per_step.append([figure / size for figure in figures])
            row(f"marin-steps, chain of {size:,}", figures)
            if importlib.util.find_spec("joblib"):
                row(f"joblib.Memory, chain of {size:,}", cold_and_cached("joblib_chain", size))
        if not importlib.util.find_spec("joblib"):
            print("joblib is not installed, so there is no baseline.")
        row(f"marin-steps, chain of {sizes[0]:,}, LocalWorkers(2)", cold_and_cached("chain", sizes[0], 2))
        row("marin-steps, one file of 256 MiB", cold_and_cached("large_file"))
        if len(sizes) > 1:
            cold, cached = (last / first for first, last in zip(per_step[0], per_step[-1], strict=True))
            label = f"time per step, {sizes[-1]:,} over {sizes[0]:,}"
            print(f"{label:<44}{cold:>8.2f} x{cached:>8.2f} x")


if __name__ == "__main__":
    main()
