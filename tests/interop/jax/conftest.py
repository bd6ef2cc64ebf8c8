"""Plain Python with JAX is the oracle: for values, dtypes, weak types and classes."""

import warnings

import jax
import numpy as np
import pytest

import qiln


def _same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for k, (ours, theirs) in enumerate(zip(*map(jax.tree.leaves, (got, want)), strict=True)):
        assert type(ours) is type(theirs), k
        if isinstance(theirs, jax.Array):
            assert jax.typeof(ours) == jax.typeof(theirs), k
            if jax.dtypes.issubdtype(theirs.dtype, jax.dtypes.prng_key):
                ours, theirs = map(jax.random.key_data, (ours, theirs))
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), k
        if theirs.dtype.kind in "fc":
            tolerance = 1e-9 if np.finfo(theirs.dtype).bits == 64 else 2e-5
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"leaf {k}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"leaf {k}")


@pytest.fixture
def same():
    return _same


@pytest.fixture
def agree():
    """Checks that the function is native, compiles once, and gives what the oracle gives."""

    def check(f, *calls, compiles=1, oracle=None, **options):
        compiled = qiln.jit(f, **options)
        for args in calls:
            with warnings.catch_warnings(action="error", category=qiln.PerformanceWarning):
                got = compiled(*args)
            _same(got, (oracle or f)(*args))
        assert compiled.stats.compiles == compiles
        return compiled

    return check


@pytest.fixture(autouse=True, scope="module")
def quick_oracle():
    """The arrays are small, so XLA's optimizations would only take time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def x64(request):
    """On, as under Catalyst, unless a test has this fixture as a parameter."""
    with jax.enable_x64(getattr(request, "param", True)):
        yield
