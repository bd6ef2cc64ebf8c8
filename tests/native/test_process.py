"""What only a whole process shows: the disk cache, the thread pool, and memory."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from oracle import rand, same

import qiln


@pytest.fixture
def run(tmp_path):
    def run(text, **environ):
        path = tmp_path / "script.py"
        path.write_text("import os, numpy as np, qiln\n" + textwrap.dedent(text))
        done = subprocess.run(
            [sys.executable, path],
            env=os.environ | environ,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0 and not done.stderr, done.stderr
        return done.stdout.split()

    return run


def test_a_second_process_loads_the_code_from_disk(run):
    script = """
        f = qiln.jit(lambda x: (np.exp(x) * 17.5).sum())
        print(f(np.zeros(4)), f.stats.compiles, f.stats.disk_hits)
    """
    assert run(script, QILN_CACHE="0") == ["70.0", "1", "0"]
    assert run(script) == ["70.0", "1", "0"]
    assert run(script) == ["70.0", "1", "1"]
    assert run(script, QILN_CACHE="0") == ["70.0", "1", "0"]
    assert run(script.replace("17.5", "18.5")) == ["74.0", "1", "0"]


def hits(function):
    compiled = qiln.jit(function)
    same(compiled(rand(3)), function(rand(3)))
    return compiled.stats.disk_hits


def test_a_damaged_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("QILN_CACHE_DIR", str(tmp_path))
    assert [hits(lambda x: x + 1), hits(lambda x: x + 1)] == [0, 1]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [hits(lambda x: x + 1), hits(lambda x: x + 1)] == [0, 1]


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QILN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [hits(lambda x: x + 1), hits(lambda x: x + 1)] == [0, 0]


def test_cached_code_takes_each_programs_own_constants():
    assert (
        hits(lambda x: x + np.array([1.0, 2, 3])) <= hits(lambda x: x + np.array([4.0, 5, 6])) == 1
    )


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_results_do_not_depend_on_the_number_of_threads(run):
    script = """
        x = np.random.default_rng(0).normal(size=(700, 900))
        f = qiln.jit(lambda x: (np.sin(x).sum(), x.sum(0).prod(), np.exp(x).sum(1).sum()))
        before = len(os.listdir("/proc/self/task"))
        results = {f(x) for _ in range(200)}
        print(len(os.listdir("/proc/self/task")) - before, *(v.hex() for r in results for v in r))
    """
    (ticker, *alone), (pool, *shared) = (run(script, QILN_NUM_THREADS=n) for n in ("1", "5"))
    assert (ticker, pool) == ("1", "5") and alone == shared and len(alone) == 3


def test_a_forked_child_has_threads_of_its_own(run):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        f, x = qiln.jit(lambda x: np.cos(x).sum()), np.zeros(1_000_000)
        f(x)
        if not os.fork():
            os._exit(int(f(x) != len(x)))
        print(os.wait()[1])
    """
    assert run(script, QILN_NUM_THREADS="3") == ["0"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_failing_calls_leak_nothing_and_a_failed_allocation_is_a_memory_error(run):
    script = """
        import resource, sys

        @qiln.jit
        def f(x, n, i):
            kept = np.cumsum(x)
            return np.cumsum(np.ones(n)), kept[i]

        x = np.ones(1_000_000)
        f(x, 5, 0)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
        references = sys.getrefcount(x)
        for n, i, error in [(2**32, 0, MemoryError), (10**6, 10**7, IndexError)] * 60:
            try:
                f(x, n, i)
            except error as caught:
                assert str(max(n, i)) in str(caught) and "line 8" in str(caught), caught
            else:
                raise AssertionError
            assert f(x, 10**6, 2)[1] == 3
        print(sys.getrefcount(x) - references)
    """
    assert run(script) == ["0"]


def test_results_are_ordinary_arrays_that_own_their_memory():
    result = qiln.jit(lambda x: x + 1)(np.zeros(5000))
    assert type(result) is np.ndarray and result.flags.owndata and result.base is None
    result.resize(90_000, refcheck=False)
    assert result.sum() == 5000
