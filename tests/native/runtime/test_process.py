"""What only a whole process shows: the disk cache, the thread pool, and memory."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from oracle import rand, same

import qiln
from qiln.native.abi.support import check_support
from qiln.native.cpu import loader
from qiln.native.llvm import cache, prebuilt
from qiln.native.llvm.processors import quotas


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


def test_an_entry_that_others_could_have_written_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("QILN_CACHE_DIR", str(tmp_path / "new"))
    assert hits(lambda x: x + 2) == 0
    (entry,) = (tmp_path / "new").iterdir()
    assert [path.stat().st_mode & 0o777 for path in (entry, entry.parent)] == [0o600, 0o700]
    entry.chmod(0o666)
    assert [hits(lambda x: x + 2), hits(lambda x: x + 2)] == [0, 1]


def test_the_cache_keeps_what_was_used_last_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("QILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("QILN_CACHE_MB", "0.01")
    for name in ("notes.txt", "dead.1.2.qilnd"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    keys = [cache.digest(bytes([k])) for k in range(30)]
    for k, key in enumerate(keys):
        cache.write(key, bytes(1000))
        os.utime(tmp_path / f"{key.hex()}.qilno", (k, k))
        assert cache.read(keys[0])
    assert sum(path.stat().st_size for path in cache.entries()) <= 10_000
    assert cache.read(keys[-1]) and not cache.read(keys[1])
    assert [path.name for path in tmp_path.glob("*.*") if path.suffix != ".qilno"] == ["notes.txt"]


def test_processes_share_a_cache_while_one_is_killed_as_it_writes(run, tmp_path):
    script = """
        import signal
        from qiln.native.llvm import cache

        def total(k):
            return qiln.jit(lambda x: (x * k).sum())(np.ones(4))

        class Dying:
            def __init__(self, descriptor, mode):
                os.write(descriptor, b"half")
                os.kill(os.getpid(), signal.SIGKILL)

        total(0)
        os.environ["QILN_CACHE_DIR"] = os.environ["SHARED"]
        for child in range(3):
            if not os.fork():
                if not child:
                    cache.open = Dying
                    total(9)  # The others may already have written all the rest.
                os._exit(int([total(k) for k in range(2, 6)] != [8, 12, 16, 20]))
        print(*sorted(os.wait()[1] for _ in range(3)), total(2), len(cache.entries()))
    """
    environ = {"SHARED": str(tmp_path / "shared"), "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    *statuses, total, entries = run(script, **environ)
    assert (statuses, total) == (["0", "0", "9"], "8.0") and int(entries) >= 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hundred_thousand_calls_leak_nothing(run):
    script = """
        import contextlib, gc, sys

        @qiln.jit
        def f(n, i):
            a = np.sort(np.sin(np.arange(n)))
            return a[i:], {"item": a[i]}

        def used(calls):
            for k in range(calls):
                with contextlib.suppress(IndexError):
                    f(40, k % 2 * 5000)
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * 4096, sys.getallocatedblocks()

        before = used(1000)
        print(*np.subtract(used(100_000), before))
    """
    memory, objects = map(int, run(script))
    assert memory < 500_000 and objects < 1000


def test_ctrl_c_stops_an_endless_loop(run):
    script = """
        import signal, threading

        @qiln.jit
        def spin(x):
            while x > 0:
                x = x / 2 + 1
            return x

        spin(0.0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            spin(1.0)
        except KeyboardInterrupt:
            print("interrupted", spin(-1.0))
    """
    assert run(script) == ["interrupted", "-1.0"]


@pytest.mark.parametrize(
    "shape", [(2**32, 2**32), (2**62, 4), (2**61, 1), (3, 2**63 - 1), (2**21, 2**21, 2**22)]
)
def test_sizes_cannot_overflow_into_a_small_allocation(shape):
    for f in (
        lambda *shape: np.empty(shape),
        lambda *shape: np.tile(np.ones(2), shape),
        lambda *shape: np.ones(4).repeat(shape[0]).repeat(shape[1]).repeat(shape[-1]),
        lambda *shape: np.pad(np.ones((2,) * len(shape)), [(n, n) for n in shape]),
        lambda *shape: np.broadcast_to(1.0, shape).copy(),
    ):
        with pytest.raises((MemoryError, ValueError, OverflowError)):
            qiln.jit(f)(*shape)


@pytest.mark.parametrize("index", ["[len(a) + 0 * n]", "[-len(a) - 1 + 0 * n]"])
def test_the_debug_allocator_catches_a_stray_read(run, index):
    script = f"""
        f = qiln.jit(lambda n: (a := np.cumsum(np.ones(n))){index}, checks=False)
        f.compile(5)
        if not os.fork():
            f(5), f(5)
            os._exit(0)
        print(os.WTERMSIG(os.wait()[1]), np.isnan(qiln.jit(lambda n: np.empty(n))(3)).all())
    """
    environ = {"QILN_DEBUG_ALLOCATOR": "1", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run(script, **environ) == [str(int(signal.SIGSEGV)), "True"]


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("numpy.__version__", "3.0.0", "NumPy 2, not 3.0.0"),
        ("numpy.__version__", "1.26.4", "NumPy 2.2 or later"),
        ("llvmlite.__version__", "0.44.0", "llvmlite 0.50 or later"),
        ("sys.abiflags", "t", "with the GIL"),
    ],
)
def test_an_unsupported_library_is_named(monkeypatch, target, value, message):
    monkeypatch.setattr(target, value)
    with pytest.raises(RuntimeError, match=message):
        check_support()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_forked_child_reads_its_own_number_of_threads(run):
    script = """
        f, x = qiln.jit(lambda x: np.cos(x).sum()), np.zeros(1_000_000)
        f(x)
        for setting in ("4", "1", "many"):
            if not os.fork():
                os.environ["QILN_NUM_THREADS"] = setting
                try:
                    print(f(x) == len(x) and len(os.listdir("/proc/self/task")), flush=True)
                except ValueError:
                    print("refused", flush=True)
                os._exit(0)
            os.wait()
    """
    environ = {"QILN_NUM_THREADS": "2", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run(script, **environ) == ["5", "2", "refused"]  # One of them is the ticker.


@pytest.mark.parametrize(
    ("groups", "root", "kind", "want"),
    [
        ("0::/a/b", "/", "cgroup2 none rw", [1.5, 4]),
        ("3:cpuset:/\n2:cpu,cpuacct:/a/b\n0::/", "/", "cgroup none rw,cpu,cpuacct", [1.5, 4]),
        ("2:cpu:/docker/x/a/b", "/docker/x", "cgroup none rw,cpu", [1.5, 4]),
        ("2:cpu:/elsewhere/a", "/docker/x", "cgroup none rw,cpu", [4]),
        ("2:cpu:/a/b", "/", "cgroup none rw,cpuset", []),
    ],
)
def test_the_quotas_of_nested_control_groups(tmp_path, groups, root, kind, want):
    (tmp_path / "cgroup").write_text(groups + "\n")
    mount = str(tmp_path / "the mount").replace(" ", r"\040")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {mount} rw shared:4 - {kind}\n"
    )
    for name, quota in {"": 400, "a": 150, "a/b": None}.items():
        (folder := tmp_path / "the mount" / name).mkdir()
        if "cgroup2" in kind:
            (folder / "cpu.max").write_text(f"{quota or 'max'} 100\n")
        else:
            (folder / "cpu.cfs_quota_us").write_text(f"{quota or -1}\n")
            (folder / "cpu.cfs_period_us").write_text("100\n")
    assert list(quotas(tmp_path)) == want and not list(quotas(tmp_path / "absent"))


@pytest.mark.parametrize("home", ["unknown", "unwritable"])
def test_without_a_home_the_cache_is_a_private_temporary_folder(home, tmp_path, monkeypatch):
    for name in ("QILN_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda user: {}[user])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if home == "unwritable":
        monkeypatch.setenv("HOME", os.devnull)
    assert [hits(lambda x: x + 1), hits(lambda x: x + 1)] == [0, 1]
    (folder,) = tmp_path.iterdir()
    folder.chmod(0o777)
    assert hits(lambda x: x + 1) == 0 and not cache.entries()


def test_the_runtime_is_built_again_when_its_text_changes_and_only_then(run, tmp_path):
    script = """
        from qiln.native.llvm.engine import Engine

        compile, built = Engine.compile, []
        Engine.compile = lambda *args: built.append(args) or compile(*args)
        qiln.native.cpu.runtime()
        print(len(built), qiln.__file__.startswith(os.environ["PYTHONPATH"]))
    """
    copy = shutil.copytree(Path(qiln.__file__).parent, tmp_path / "moved" / "qiln")
    prebuilt.object_code(prebuilt.Library("runtime", loader.runtime_source, ()))
    assert run(script, PYTHONPATH=str(copy.parent)) == ["0", "True"]
    (file,) = (p for p in copy.rglob("*.py") if "\nMAX_ELEMENTS = " in p.read_text())
    with file.open("a") as text:
        text.write("MAX_ELEMENTS //= 2\n")
    assert run(script, PYTHONPATH=str(copy.parent)) == ["1", "True"]


def test_small_threads_compile_and_run_circuits_and_products(run):
    script = """
        import sys, threading

        sys.stderr = open(os.devnull, "w")  # The simulator may have to be built.
        matrix = np.linalg.qr(np.random.default_rng(0).normal(size=(512, 512)))[0]

        @qiln.qnode(qiln.device("default.qubit", wires=17))
        def circuit(angle):
            for wire in range(17):
                qiln.RX(angle, wire)
                qiln.CZ([wire, (wire + 5) % 17])
            return qiln.expval(qiln.Z(0))

        @qiln.qnode(qiln.device("default.qubit", wires=12))
        def wide(matrix):
            qiln.QubitUnitary(matrix, range(9))
            return qiln.probs(wires=range(9))

        def work():
            thin = qiln.jit(lambda a: a @ a.T)(matrix[:20])
            print(np.isclose(circuit(0.3), np.cos(0.3)), np.allclose(thin, np.eye(20)))
            print(np.allclose(wide(matrix), matrix[:, 0] ** 2), threading.stack_size() == size)

        # Later versions of Python keep much of a stack in reserve.
        threading.stack_size(size := (64 if sys.version_info < (3, 14) else 128) * 1024)
        threading.Thread(target=work).start()
    """
    assert run(script, QILN_CACHE="0") == ["True"] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_lapack_without_memory_is_a_memory_error_on_any_thread(run):
    script = """
        import resource

        @qiln.jit
        def each(a, n):
            out = np.zeros(n)
            for i in qiln.prange(n):
                out[i] = np.linalg.slogdet(a[i])[1]
            return out

        one = qiln.jit(lambda a: np.linalg.slogdet(a)[1])
        small, large = (np.broadcast_to(np.arange(n) + 1.0, (8, n, n)) for n in (200, 2**14))
        one(small[0]), each(small, 8)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        for f, *args in [(np.linalg.slogdet, large[0]), (one, large[0]), (each, large, 8)]:
            try:
                print(f(*args))
            except MemoryError as error:
                print("workspace" in str(error))
    """
    plain, *compiled = run(script, QILN_NUM_THREADS="3")
    assert compiled == ["True", "True"] or plain != "False"  # Older NumPy does not report it.


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc for its heap's size")
def test_dropped_functions_leave_nothing_behind(run):
    script = """
        import ctypes, gc

        class Heap(ctypes.Structure):
            _fields_ = [("words", ctypes.c_int * 10)]

        def power(x):
            for _ in range(int(x)):
                x = x * 0.5 + 1.5
            return x

        def used(count):
            for _ in range(count):
                assert qiln.jit(power)(1.0) == kept(1.0)
            gc.collect()
            return info().words[7]

        info, kept = ctypes.CDLL(None).mallinfo, qiln.jit(lambda x: x * 2)
        info.restype = Heap
        before = used(32)
        print((used(64) - before) // 64)
    """
    assert int(*run(script, QILN_CACHE="0")) < 3000


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Python itself needs a larger stack")
def test_a_circuit_on_the_smallest_thread(run):
    script = """
        import sys, threading

        sys.stderr = open(os.devnull, "w")  # The simulator may have to be built.

        @qiln.qnode(qiln.device("default.qubit", wires=2))
        def circuit(angle):
            qiln.Hadamard(1)
            qiln.RX(angle, 0)
            return qiln.expval(qiln.Z(0))

        threading.stack_size(32768)
        threading.Thread(target=lambda: print(np.isclose(circuit(0.3), np.cos(0.3)))).start()
    """
    assert run(script) == ["True"]


def test_compiling_near_the_recursion_limit_prints_nothing(run):
    script = """
        def down(depth, f):
            return down(depth - 1, f) if depth else f(np.ones(3))

        for depth in range(975, 990):
            try:
                print(down(depth, qiln.jit(lambda x: x * depth))[0] == depth)
            except RecursionError:
                pass
    """
    assert set(run(script, QILN_CACHE="0")) == {"True"}
