"""A scenario is a function of `jit` that sets up state, calls, and gives all that it has seen.

It must give the same when `jit` does nothing.
"""

import functools
import importlib
import inspect
import sys
import textwrap
import threading
import warnings

import numpy as np

import qiln

X = np.linspace(0.5, 2.0, 4)
X.flags.writeable = False


def alike(got, want):
    """Equal in type, structure and value."""
    assert type(got) is type(want), (got, want)
    if isinstance(want, dict):
        alike(list(got.items()), list(want.items()))
    elif isinstance(want, tuple | list):
        assert len(got) == len(want), (got, want)
        for pair in zip(got, want, strict=True):
            alike(*pair)
    elif isinstance(want, np.ndarray | np.inexact | float) and np.asarray(want).dtype.kind in "fc":
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, strict=True)
    elif isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert got == want


def scenario(function=None, *, compiles=None):
    """Makes a test of it. With `compiles`, no function may be compiled more often."""
    if function is None:
        return functools.partial(scenario, compiles=compiles)

    def test(**fixtures):
        compiled = []

        def jit(f):
            compiled.append(qiln.jit(f))
            return compiled[-1]

        want = function(lambda f: f, **fixtures)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", qiln.PerformanceWarning)
            alike(function(jit, **fixtures), want)
        # Python gives the right result where the compiler has failed, which must not hide that.
        assert not [each for each in seen if "compiling it raised" in str(each.message)]
        assert compiled and all(f.stats.compiles <= (compiles or 100) for f in compiled)

    _, *fixtures = inspect.signature(function).parameters.values()
    test.__signature__ = inspect.Signature(
        [each.replace(kind=each.KEYWORD_ONLY) for each in fixtures]
    )
    return test


def around(f, change):
    first = f()
    change()
    return first, f()


def in_threads(work):
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def imported(folder, monkeypatch, name, source):
    """A fresh module with this name and source."""
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, name, None)
    del sys.modules[name]
    return importlib.import_module(name)


class Thing:
    def __init__(self, k):
        self.k = k

    def __lt__(self, other):
        return self.k < other.k
