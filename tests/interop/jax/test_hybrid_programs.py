"""One source gives the same results in qiln, in plain PennyLane with JAX, and in Catalyst.

`CATALYST_PYTHON` names the interpreter of an environment that has Catalyst and optax.
"""

import os
import pickle
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import hybrid_programs
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
import pytest
from hybrid_programs import PROGRAMS

import qiln

PYTHON = os.environ.get("CATALYST_PYTHON")


def plain_grad(f, method=None, h=None):
    if method != "fd":
        return jax.grad(f)
    return lambda x, *rest: jnp.array(
        [(f(x + move, *rest) - f(x, *rest)) / h for move in h * jnp.eye(len(x))]
    )


def plain_vmap(f):
    """Lightning's derivatives do not take JAX's batches."""
    return lambda *batches: jax.tree.map(lambda *rows: jnp.stack(rows), *map(f, *batches))


PLAIN = SimpleNamespace(
    qjit=lambda f=None, autograph=False: f or (lambda f: f),
    for_loop=qml.for_loop,
    while_loop=qml.while_loop,
    cond=qml.cond,
    measure=qml.measure,
    grad=plain_grad,
    value_and_grad=jax.value_and_grad,
    jacobian=jax.jacobian,
    vmap=plain_vmap,
)


def check(name, want):
    function, arguments = PROGRAMS[name](qiln)
    with warnings.catch_warnings(action="error", category=qiln.PerformanceWarning):
        got = function(*arguments)
    for ours, theirs in zip(jax.tree.leaves(got), want, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=0, atol=1e-9, strict=True)
    assert function.stats.compiles == 1


@pytest.mark.parametrize("name", PROGRAMS)
def test_plain_pennylane_agrees(name):
    function, arguments = PROGRAMS[name](PLAIN)
    check(name, [np.asarray(leaf) for leaf in jax.tree.leaves(function(*arguments))])


@pytest.fixture(scope="module")
def from_catalyst(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalyst")
    command = [os.path.abspath(PYTHON), Path(__file__).with_name("catalyst_results.py"), "out"]
    environment = os.environ | {"PYTHONPATH": str(Path(hybrid_programs.__file__).parent)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "out").read_bytes())


@pytest.mark.skipif(not PYTHON, reason="CATALYST_PYTHON is not set")
@pytest.mark.parametrize("name", PROGRAMS)
def test_catalyst_agrees(name, from_catalyst):
    check(name, from_catalyst[name])


def test_every_derivative_by_differences_takes_jaxs_arrays(agree):
    def f(x, scale):
        return jnp.sum(x.at[0].multiply(scale) * x)

    def derivatives(x, scale, library=qiln):
        options = {} if library is jax else {"method": "fd", "h": 2.0**-40}
        return (
            library.value_and_grad(f, argnums=(0, 1), **options)(x, scale),
            library.jacobian(lambda x: x.at[1].set(3 * x[0]), **options)(x),
            library.jvp(f, (x, scale), (x, scale), **options),
            library.vjp(f, x, scale, **options)[1](scale),
        )

    # Powers of two keep the differences free of rounding errors.
    arguments = jnp.array([1.0, 2.0]), jnp.array(0.5, float)
    agree(derivatives, arguments, oracle=jax.jit(lambda *args: derivatives(*args, library=jax)))
