"""`vmap` on an executor, and compiled functions on other processes."""

import asyncio
import io
import pickle
import random
import sys
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest
from oracle import rand, same

import qiln
from qiln.api.vmap import tasks


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(3) as executor:
        yield executor


def affine(x, tree, scale=1.0):
    return {"y": x * tree["a"] * scale + tree["b"].sum(), "b": tree["b"] * 2}


@pytest.mark.parametrize("count", [0, 1, 7, 257, 1000])
def test_it_gives_what_vmap_gives_and_compiles_once(count, pool):
    axes = {"in_axes": (-1, {"a": 0, "b": None}), "out_axes": {"y": 1, "b": 0}}
    args = rand(count, 3).T, {"a": rand(count), "b": rand(2)}
    sweep = qiln.vmap(affine, **axes, executor=pool)
    same(sweep(*args, scale=rand(count)), qiln.vmap(affine, **axes)(*args, scale=rand(count)))
    assert sweep.__name__ == "affine" and sweep._part.stats.compiles == 1


def test_a_result_that_does_not_vary(pool):
    sweep = qiln.vmap(lambda x, y: (x + y, 2 * y), (0, None), (0, None), executor=pool)
    same(sweep(rand(3), 1.5), (rand(3) + 1.5, 3.0))


def noisy(x):
    return x + np.random.default_rng().random()


def coin(seed):
    @qiln.qnode(qiln.device("default.qubit", wires=1, shots=64, seed=seed))
    def circuit(_):
        qiln.Hadamard(0)
        return qiln.sample(wires=0)

    return circuit


@pytest.mark.parametrize(
    "make",
    [
        coin,
        lambda seed: qiln.jit(coin(None), seed=seed),
        lambda seed: qiln.jit(noisy, seed=seed),
        lambda seed: qiln.grad(qiln.jit(lambda x: noisy(x) ** 2, seed=seed)),
    ],
)
def test_seeded_draws_do_not_depend_on_the_workers(make):
    def twice(seed, workers):
        with ThreadPoolExecutor(workers) as pool:
            sweep = qiln.vmap(make(seed), executor=pool)
            return np.concatenate([sweep(np.zeros(6)), sweep(np.zeros(6))]).reshape(12, -1)

    first = twice(1, 1)
    np.testing.assert_array_equal(twice(1, 4), first)
    every = np.concatenate([first, twice(2, 2), twice(None, 2), twice(None, 2)])
    assert len(np.unique(every, axis=0)) == 48


def test_a_batch_without_arguments(pool):
    assert len(set(qiln.vmap(noisy, None, axis_size=300, executor=pool)(0.0))) == 300


COUNT, RANDOM = 0, np.random.default_rng(0)


def counts(x):
    global COUNT
    COUNT += 1


def clears(x):
    x[0] = 0


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (counts, "COUNT"),
        (clears, "x"),
        (lambda x: RANDOM.random(), "RANDOM"),
        (lambda x: np.random.rand(), "the generator of RandomState.rand"),
        (lambda x: random.gauss(0, 1), "the generator of Random.gauss"),
    ],
)
def test_writes_that_would_be_lost_are_refused(f, name, pool):
    with pytest.raises(qiln.CompileError, match=f"changes {name}, and on an executor"):
        qiln.vmap(f, executor=pool)(rand(4, 2))


def test_misuse(pool):
    sweep = qiln.vmap(np.add, executor=pool)
    with pytest.raises(ValueError, match=r"args\[0\] has 2, and args\[1\] has 3"):
        sweep(rand(2), rand(3))
    with pytest.raises(ValueError, match="cannot map axis 0"):
        sweep(rand(2), 1.0)
    with pytest.raises(qiln.CompileError, match="outermost"):
        qiln.jit(sweep)(rand(2), rand(2))
    with pytest.raises(TypeError, match="executor must be"):
        qiln.vmap(np.add, executor=4)


class Stalling(Executor):
    """It runs its first two tasks at once, and never the others."""

    def __init__(self):
        self.futures = []

    def submit(self, function, /, *args):
        self.futures.append(future := Future())
        if len(self.futures) <= 2:
            try:
                future.set_result(function(*args))
            except IndexError as error:
                future.set_exception(error)
        return future


def test_an_error_is_raised_and_cancels_the_rest():
    table, executor = rand(3), Stalling()
    with pytest.raises(IndexError, match="index 9"):
        qiln.vmap(lambda i: table[i], executor=executor)(np.array([0, 9, 1, 2]))
    assert [future.cancelled() for future in executor.futures] == [False, False, True, True]


def test_the_error_state_reaches_the_workers(pool):
    sweep = qiln.vmap(lambda x: np.log(x), executor=pool)
    with (
        pytest.warns(qiln.PerformanceWarning),
        np.errstate(divide="raise"),
        pytest.raises(FloatingPointError),
    ):
        sweep(np.arange(3.0))


class Remote(Executor):
    """Each task is pickled, and runs with the memory of the next of several workers."""

    def __init__(self, workers, monkeypatch):
        self.memories, self.patch, self.sizes = [(b"", None)] * workers, monkeypatch.setattr, []

    def submit(self, *task):
        self.sizes.append(len(data := pickle.dumps(task)))
        function, *args = pickle.loads(data)
        worker, future = len(self.sizes) % len(self.memories), Future()
        self.patch(tasks, "_latest", self.memories[worker])
        self.patch(tasks.os, "getpid", lambda: worker)
        future.set_result(function(*args))
        self.memories[worker] = tasks._latest
        return future


@pytest.mark.parametrize("workers", [1, 4])
def test_a_large_job_is_sent_about_once_to_each_worker(workers, monkeypatch):
    table, executor = rand(20_000), Remote(workers, monkeypatch)
    sweep = qiln.vmap(lambda i: table[i], executor=executor)
    for _ in range(2):
        same(sweep(np.arange(300)), table[:300])
        assert workers <= sum(size > table.nbytes for size in executor.sizes) <= 2 * workers
        executor.sizes.clear()
        table += 1


def test_an_asynchronous_client_gives_an_awaitable(tmp_path):
    distributed, table = pytest.importorskip("distributed"), rand(5)

    async def main():
        options = {"processes": False, "protocol": "tcp://", "local_directory": tmp_path}
        options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        options |= {"host": "127.0.0.1", "dashboard_address": None, "asynchronous": True}
        async with distributed.Client(n_workers=1, **options) as client:
            sweep = qiln.vmap(lambda i: table[i], executor=client)
            same(await sweep(np.arange(5)), table)
            same(await sweep(np.arange(0)), table[:0])
            with pytest.raises(IndexError, match="index 7"):
                await sweep(np.array([1, 7, 9]))

    asyncio.run(main())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_and_not_in_a_file(is_terminal, pool, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    qiln.vmap(noisy, executor=pool)(rand(600))
    if is_terminal:
        _, first, *_, last = stream.getvalue().split("\r")
        assert first.startswith("noisy:   0%") and " 0/600 " in first
        assert last.startswith("noisy: 100%") and " 600/600 " in last and last.endswith("\n")
    else:
        assert not stream.getvalue()
    assert not [each for each in threading.enumerate() if type(each).__module__.startswith("tqdm")]


_PROGRAMS = """
    import os, signal, sys, multiprocessing
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    import numpy as np, qiln

    class Model:
        gain = 2.0

        def helper(self, x):
            return self.gain * x if x > 0 else 0.0

        @qiln.jit
        def predict(self, x):
            return self.helper(x)

    def counted(f, *args):
        return f(*args), os.getpid(), getattr(f, "__func__", f).stats.compiles

    def once_for_each_worker(found):
        compiles = {}
        for _, worker, count in found:
            compiles[worker] = compiles.get(worker, 0) + count
        assert set(compiles.values()) == {1}, compiles
        return [value for value, _, _ in found]

    def programs():
        table = np.arange(3.0)

        @qiln.jit
        def f(x):
            return table.sum() * x if x > 1 else -x

        @qiln.qnode(qiln.device("default.qubit", wires=1))
        def exact(a):
            qiln.RX(a, 0)
            return qiln.expval(qiln.Z(0))

        sampled = qiln.QNode(exact.func, qiln.device("default.qubit", 1, shots=999, seed=3))
        return f, exact, sampled

    angles = np.linspace(0.5, 2.5, 12)
    wanted = np.where(angles > 1, 3 * angles, -angles)

    def on_one_thread():
        with ThreadPoolExecutor(1) as pool:
            return qiln.vmap(programs()[2], executor=pool)(angles)
"""


def test_process_pools_and_joblib(script):
    pytest.importorskip("joblib")
    assert "ok" in script(
        _PROGRAMS
        + """
    if __name__ == "__main__":
        import joblib

        f, exact, sampled = programs()
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            found = list(pool.map(counted, [f] * 12, angles))
            assert np.allclose(once_for_each_worker(found), wanted)
            assert np.allclose(list(pool.map(exact, angles)), np.cos(angles))
            assert np.allclose(qiln.vmap(qiln.grad(exact), executor=pool)(angles), -np.sin(angles))
            assert (qiln.vmap(sampled, executor=pool)(angles) == on_one_thread()).all()
            large = np.arange(1e5)
            assert (qiln.vmap(lambda i: large[i], executor=pool)(np.arange(99)) == large[:99]).all()
            apply = qiln.vmap(lambda g, x: g(x), (None, 0), executor=pool)
            assert np.allclose(apply(lambda x: x + 1 if x else x, angles), angles + 1)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert np.allclose(pool.map(f, angles), wanted)

        parallel = joblib.Parallel(2)
        found = parallel(joblib.delayed(counted)(f, x) for x in angles)
        assert np.allclose(once_for_each_worker(found), wanted)
        total = qiln.jit(lambda x: x.sum())  # joblib hands it so large an array as a memory map.
        assert parallel(joblib.delayed(total)(np.ones(200_000)) for _ in "ab") == [200_000] * 2
        print("ok")
    """
    )


def test_a_dask_cluster(script, tmp_path):
    pytest.importorskip("distributed")
    assert "ok" in script(
        _PROGRAMS
        + """
    def die_once(a, marker):
        if a == angles[5] and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        import dask.array as da
        from distributed import Client, LocalCluster

        f, exact, sampled = programs()
        options = dict(host="127.0.0.1", dashboard_address=None, local_directory=sys.argv[1])
        options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        cluster = LocalCluster(n_workers=2, threads_per_worker=2, processes=True, **options)
        with cluster, Client(cluster) as client:
            assert np.allclose(client.gather(client.map(f, angles)), wanted)
            assert np.allclose(client.gather(client.map(exact, angles)), np.cos(angles))
            for g, want in [(qiln.grad(exact), -np.sin(angles)), (Model().predict, 2 * angles)]:
                tasks = [client.submit(counted, g, x) for x in angles]
                found = client.gather(tasks)
                assert np.allclose([value for value, _, _ in found], want)
            g = qiln.jit(lambda x: x + 1 if x else 0)
            found = [client.submit(counted, g, x).result() for x in angles]
            assert np.allclose(once_for_each_worker(found), angles + 1)
            for g in (qiln.jit(Model().helper), Model().predict):
                found = [client.submit(counted, g, x, pure=False).result() for x in angles]
                assert np.allclose([value for value, _, _ in found], 2 * angles)
                assert sum(compiles for _, _, compiles in found) <= 2

            blocks = da.from_array(angles, chunks=5)
            assert np.allclose(blocks.map_blocks(qiln.vmap(f)).compute(), wanted)
            assert np.allclose(blocks.map_blocks(qiln.vmap(exact)).compute(), np.cos(angles))
            assert np.allclose(qiln.vmap(f, executor=client.get_executor())(angles), wanted)
            large = np.arange(1e5)
            sweep = qiln.vmap(lambda i: large[i], executor=client.get_executor())
            assert (sweep(np.arange(9)) == large[:9]).all()

            marker = os.path.join(sys.argv[1], "killed")

            def fatal(a):
                qiln.debug.callback(die_once, a, marker)
                return sampled(a)

            assert (qiln.vmap(fatal, executor=client)(angles) == on_one_thread()).all()
            assert os.path.exists(marker)
        print("ok")
    """,
        tmp_path,
    )
