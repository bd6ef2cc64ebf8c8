"""The entry points, in a fresh process that has neither JAX nor Catalyst."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]

LIBRARY = """
import pennylane as qml

def ramp(angle, count):
    qml.H(0)

    @qml.for_loop(count)
    def step(k):
        qml.cond(k > 0, qml.RY)(angle, 0)
        qml.adjoint(qml.ctrl(qml.RX(angle, 1), 0))

    step()
"""

PROGRAM = """
import importlib.machinery
import sys


class Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        hidden = name.partition(".")[0] in ("jax", "jaxlib", "optax", "catalyst")
        return None if hidden else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Finder

import numpy as np
import pennylane as qml
from library import ramp

assert "qiln" not in sys.modules and "qiln" in qml.compiler.available_compilers()


@qml.qnode(qml.device("default.qubit", wires=5))
def circuit(x, count):
    qml.UCCSD(x, range(4), [[0, 1, 2]], [[[0, 1], [2, 3]]], np.array([1, 1, 0, 0]))
    ramp(x[0], count)
    qml.cond(qml.measure(1), qml.X)(0)
    return qml.expval(qml.Z(0))


x = qml.numpy.array([0.3, 0.5])
compiled = qml.qjit(circuit, compiler="qiln")
assert all(np.isclose(compiled(x, count), circuit(x, count)) for count in (2, 3))
assert compiled.stats.compiles == 1
assert qml.draw(compiled)(x, 1) == qml.draw(circuit)(x, 1)
nested = qml.qjit(lambda x: qml.qjit(circuit, compiler="qiln")(x, 2), compiler="qiln")
assert np.isclose(nested(x), circuit(x, 2))
try:
    qml.compile(compiled)
except qml.exceptions.TransformError:
    print("refused,", end=" ")


@qml.qjit(compiler="qiln", static_argnums=1)
def gradient(x, count):
    return qml.grad(circuit)(x, count), qml.compiler.active_compiler()


assert np.allclose(gradient(x, 2)[0], qml.grad(circuit)(x, 2)) and gradient(x, 2)[1] == "qiln"
assert not qml.compiler.active() and "jax" not in sys.modules
"""


def run(script, *folders):
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [sys.executable, *script], env=os.environ | {"PYTHONPATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_qjit_without_jax(tmp_path):
    packages = tmp_path / "site-packages"
    (metadata := packages / "qiln-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: qiln\nVersion: 0\n")
    points = PROJECT["entry-points"]["pennylane.compilers"]
    lines = ["[pennylane.compilers]", *(f"{name} = {value}" for name, value in points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    (packages / "library.py").write_text(LIBRARY)
    (tmp_path / "program.py").write_text(PROGRAM + "print('agreed')")
    assert run([tmp_path / "program.py"], packages) == "refused, agreed\n"


def test_importing_qiln_imports_no_pennylane():
    loaded = run(
        ["-c", "import sys, qiln.interop.pennylane.entry_context; print(*sys.modules)"]
    ).split()
    assert [name for name in loaded if "interop." in name or "pennylane" in name] == [
        "qiln.interop.frameworks",
        "qiln.interop.jax",
        "qiln.interop.pennylane",
        "qiln.interop.pennylane.entry_context",
    ]


def test_the_extra_asks_for_the_supported_versions():
    from qiln.interop.pennylane.core.internals import SUPPORTED

    major, minor = SUPPORTED[-1].split(".")
    wanted = f"pennylane>={SUPPORTED[0]},<{major}.{int(minor) + 1}"
    assert PROJECT["optional-dependencies"]["pennylane"] == [wanted]
