"""Times a sweep of long single-threaded calls on one Dask worker process and on two.

python benchmarks/sweep.py [--calls 32] [--steps 10000000] [--repeats 3] [--executor dask|processes]
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from time import perf_counter

import numpy as np

import qiln


def lyapunov(rate, steps):
    """Each step needs the one before, so a call cannot use a second thread."""
    x, total = 0.3, 0.0
    for _ in range(steps):
        x = rate * x * (1 - x)
        total += np.log(abs(rate * (1 - 2 * x)) + 1e-300)
    return total / steps


@contextmanager
def dask(workers):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster) as client:
        yield client


def processes(workers):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def timed(executor, rates, steps, repeats):
    """The first sweep starts the workers and compiles, and is not counted."""
    sweep, seconds = qiln.vmap(lyapunov, (0, None), executor=executor), []
    for _ in range(1 + repeats):
        start = perf_counter()
        result = sweep(rates, steps)
        seconds.append(perf_counter() - start)
    return result, min(seconds[1:])


def main():
    executors = {"dask": dask, "processes": processes}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--executor", choices=executors, default="dask")
    options = parser.parse_args()

    os.environ["QILN_NUM_THREADS"] = "1"
    rates, results, times = np.linspace(3.6, 3.99, options.calls), [], []
    for workers in (1, 2):
        with executors[options.executor](workers) as executor:
            result, seconds = timed(executor, rates, options.steps, options.repeats)
        print(f"{options.calls} calls on {workers} worker(s): {seconds:.2f} s")
        results.append(result)
        times.append(seconds)
    np.testing.assert_array_equal(*results)
    print(f"two workers are {times[0] / times[1]:.2f}x as fast as one")


if __name__ == "__main__":
    main()
