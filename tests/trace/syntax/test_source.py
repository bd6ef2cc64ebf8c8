"""The code that is compiled is the code that Python would run."""

import ast
import functools
import linecache
import runpy
import warnings

import numpy as np
import pytest
from oracle import agree, rand, same

import qiln


def test_several_lambdas_on_a_line():
    functions = lambda x: x or 1, lambda x: x or 2, lambda x: (lambda y: y or 3)(x)
    assert [qiln.jit(f)(0) for f in functions] == [1, 2, 3]


def test_decorated_functions_keep_their_wrappers():
    def doubled(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return 2 * function(*args, **kwargs)

        return wrapper

    @doubled
    def f(x, *, floor=0.5):
        return x if x > floor else floor

    agree(f, (1.0,), (0.0,))


@pytest.mark.parametrize(
    "data",
    [
        b"def f(x):\r\n\tif x > 0:\r\n\t\treturn 1\r\n\treturn 2\r\n",
        "\ufeffdef f(größe):\n    return 1 if größe > 0 else 2\n".encode(),
        "# coding: latin-1\ndef f(é):\n    return 1 if é > 0 else 2\n".encode("latin-1"),
        b"from __future__ import annotations\ndef f(x: T):\n"
        b"    def g(y: T): return 1 if y > 0 else 2\n    return g(x)\n",
    ],
)
def test_files_as_people_have_them(data, tmp_path):
    (path := tmp_path / "module.py").write_bytes(data)
    agree(runpy.run_path(str(path))["f"], (1,), (-1,))


def test_a_file_edited_after_import_is_not_believed(tmp_path):
    (path := tmp_path / "module.py").write_text("def f(x):\n    return x + 1\n")
    old = runpy.run_path(str(path))["f"]
    path.write_text("def f(x):\n    return x + 100 if x else 0\n")
    assert qiln.jit(old)(1) == 2
    agree(runpy.run_path(str(path))["f"], (1,), (0,))


def without_source(text, **names):
    exec(text, names := {"np": np, "qiln": qiln, "__name__": "__main__"} | names)
    return names


def test_a_function_without_source_compiles_once_and_is_guarded():
    names = without_source("def f(x):\n    return np.ones(len(x) + 1).sum() * GAIN + x", GAIN=2)
    f = qiln.jit(names["f"])
    same((f(rand(3)), f(rand(5))), (8 + rand(3), 12 + rand(5)))
    assert f.stats.compiles == 1
    names["GAIN"] = 3
    same(f(rand(3)), 12 + rand(3))


def test_explicit_loops_need_no_source():
    text = "def f(x, n):\n    return qiln.for_loop(0, n, 1)(lambda i, a: np.sin(a) + i)(x)"
    f = without_source(text)["f"]
    compiled = qiln.jit(f)
    same([compiled(rand(3), n) for n in (2, 5)], [f(rand(3), n) for n in (2, 5)])
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize(
    "expression", ["x + 1 if bag else x", "bag is same", "f'{bag}'", "len(bag) + x", "bag * x"]
)
def test_code_without_source_sees_objects_as_they_are(expression):
    class Bag:
        def __len__(self):
            return 0

        def __mul__(self, other):
            return other + 7

        def __repr__(self):
            return "a bag"

    f = without_source(f"f = lambda x: {expression}", bag=(bag := Bag()), same=bag)["f"]
    with warnings.catch_warnings(action="ignore", category=qiln.PerformanceWarning):
        assert qiln.jit(f)(2) == f(2)


def test_control_flow_without_source_runs_in_python_and_says_why():
    f = without_source("def f(x):\n    return 2 * x[0] if x[0] > 0 else 2")["f"]
    with pytest.warns(qiln.PerformanceWarning, match="source of f is not available"):
        assert qiln.jit(f)(np.ones(3) * 3) == 6
    with pytest.raises(qiln.CompileError, match="source of f is not available"):
        qiln.grad(f)(rand(3))


def test_a_notebook_cell():
    """IPython compiles a cell's statements one by one, and keeps its text only in `linecache`."""
    text = "import numpy as np\ndef f(x):\n    return np.sum(x) if x[0] > 0 else 0.0\n"
    file, names = "<ipython-input-1-0123456789ab>", {"__name__": "__main__"}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), file, "exec"), names)
    agree(names["f"], (np.ones(2),), (-np.ones(3),))
