"""A compiled function goes wherever a function does: SciPy, type checkers and notebooks."""

import inspect
import os
import pydoc
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
from oracle import rand, same
from scipy import integrate, optimize

import qiln


def rosenbrock(x: np.ndarray, a: float = 100.0) -> float:
    """A curved valley."""
    return np.sum(a * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize(
    "wrap",
    [qiln.jit, qiln.grad, qiln.vmap, qiln.checkpoint, qiln.qnode(qiln.device("default.qubit"))],
)
def test_it_keeps_its_name_docstring_and_signature(wrap):
    f = wrap(rosenbrock)
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(f, name) == getattr(rosenbrock, name)
    assert inspect.signature(f) == inspect.signature(rosenbrock)
    assert inspect.getsource(f) == inspect.getsource(rosenbrock)
    assert typing.get_type_hints(f) == typing.get_type_hints(rosenbrock)
    text = pydoc.plain(pydoc.render_doc(f))
    heading = pydoc.plaintext.document(rosenbrock).partition("\n")[0]
    assert "A curved valley." in text and "ndarray" in heading and heading in text


def test_it_keeps_its_static_types(tmp_path):
    api = pytest.importorskip("mypy.api")
    (path := tmp_path / "user.py").write_text(
        """
import qiln

@qiln.jit
def f(x: float, *, n: int = 1) -> str: return ""

@qiln.jit(checks=False)
def g(x: float) -> bytes: return b""

class Model:
    @qiln.jit
    def step(self, x: float) -> int: return 0

reveal_type((f(1.0, n=2), g(1.0), Model().step(1.0), Model.step(Model(), 1.0), f.stats.compiles))
f("a")
g(1.0, 2.0)
Model().step("a")
"""
    )
    config, source = tmp_path / "mypy.ini", Path(qiln.__file__).parents[1]
    config.write_text(f"[mypy]\nmypy_path={source}\nfollow_imports=silent\ncache_dir={os.devnull}")
    report = api.run(["--config-file", str(config), str(path)])[0].replace("builtins.", "")
    assert '"tuple[str, bytes, int, int, int]"' in report
    lines = [line.split(":")[1] for line in report.splitlines() if ": error:" in line]
    assert lines == ["15", "16", "17"]


def test_an_objective_with_its_derivatives():
    f, start = qiln.jit(rosenbrock), np.zeros(4)
    for options in (
        {"fun": f, "method": "Nelder-Mead", "options": {"xatol": 1e-8, "maxiter": 9999}},
        {"fun": qiln.value_and_grad(f), "jac": True, "method": "L-BFGS-B"},
        {"fun": f, "jac": qiln.grad(f), "hess": qiln.hessian(f), "method": "trust-exact"},
    ):
        found = optimize.minimize(x0=start, args=(10.0,), **options)
        np.testing.assert_allclose(found.x, 1, atol=1e-3)
    assert f.stats.compiles == 1


def test_fits_roots_and_integrals():
    @qiln.jit
    def decay(t, height, rate):
        return height * np.exp(-rate * t)

    t = np.linspace(0, 2, 20)
    same(optimize.curve_fit(decay, t, 3 * np.exp(-0.5 * t))[0], np.array([3, 0.5]), 1e-6)
    same(integrate.quad(decay, 0, np.inf, (3.0, 0.5))[0], 6.0, 1e-6)
    cubic = qiln.jit(lambda x: x**3 - np.array([8, 27]))
    same(optimize.root(cubic, np.ones(2), jac=qiln.jacfwd(cubic)).x, np.array([2.0, 3.0]), 1e-6)


def test_a_right_hand_side_with_its_jacobian_and_an_event():
    @qiln.jit
    def spring(t, y):
        return [y[1], -y[0]]

    crossing = qiln.jit(lambda t, y: y[0])
    crossing.terminal = True
    jacobian = qiln.jacfwd(lambda t, y: np.array(spring(t, y)), argnums=1)
    options = {"jac": jacobian, "events": crossing, "rtol": 1e-9, "atol": 1e-9}
    found = integrate.solve_ivp(spring, (0, 9), [1, 0], "Radau", **options)
    same(found.t[-1], np.pi / 2, 1e-6)
    y = rand(2)
    same(integrate.odeint(spring, y, [0, np.pi], tfirst=True)[-1], -y, 1e-5)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Runs a cell in a real kernel, and gives what it prints or the traceback that it shows."""
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    specs = KernelSpecManager(kernel_dirs=[])
    manager = KernelManager(kernel_spec_manager=specs, ip="127.0.0.1")
    assert manager.kernel_spec.argv[0] in ("python", sys.executable)
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(cell):
        shown = []

        def note(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *content.get("traceback", ())])

        client.execute_interactive(inspect.cleandoc(cell), output_hook=note, timeout=900)
        return "".join(shown).strip()

    try:
        client.wait_for_ready(900)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook(notebook):
    notebook("%colors nocolor")
    first = """
        import numpy as np, qiln
        %precision 3
        def helper(v):
            return v if v > 0 else 0.0

        @qiln.jit
        def f(x, i=0):
            total = 0.0
            for v in x:
                total += helper(v)
            return total + 0 * x[i]
        x = np.array([1.0, -2.0, 3.0])
        print(f(x), f(x[1:]), f.stats.compiles)
    """
    assert notebook(first) == "4.0 3.0 1"
    assert notebook("def helper(v): return -v if v < 0 else 0.0\nprint(f(x))") == "2.0"
    assert notebook("%%time\nprint(qiln.jit(lambda v: v * 2)(1))").startswith("2")
    error = notebook("f(x, 7)")
    assert "IndexError" in error and "return total + 0 * x[i]" in error

    classes = """
        import contextlib, dataclasses, io, multiprocessing, sys
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        @dataclasses.dataclass
        class Layer:
            gain: float

            def __call__(self, x):
                return Layer(self.gain * f(x) if x[0] > 0 else 0.0)
    """
    assert notebook(classes) == ""
    workers = """
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            with contextlib.redirect_stderr(io.StringIO()) as file:
                print(pool.submit(f, x).result(), qiln.vmap(f, executor=pool)(np.stack([x, -x])))
            assert not file.getvalue()
            for gain in (2.0, 3.0):
                print(float(pool.submit(qiln.jit(Layer(gain)), x).result().gain))
    """
    assert notebook(workers).split("\n") == ["2.0 [2. 4.]", "4.0", "6.0"]

    progress = """
        sys.modules["ipywidgets"] = None  # The bar is then text, whatever is installed.
        with ThreadPoolExecutor(1) as pool:
            qiln.vmap(f, executor=pool)(np.stack([x, -x]))
    """
    last = notebook(progress).split("\r")[-1]
    assert last.startswith("f: 100%") and " 2/2 " in last
