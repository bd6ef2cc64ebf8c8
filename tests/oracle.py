"""The reference for every compiled program is the same program run by CPython and NumPy."""

import copy
import linecache
import math
import sys
import warnings

import numpy as np
import pytest

import qiln
from qiln.ir import tree, verify
from qiln.optimize.pipeline import resolved

PASSES = [each.function for pipeline in resolved(None) for each in pipeline.passes]


def rand(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def same(got, want, rtol=1e-9, exact=False):
    """Equal in structure, dtype, shape and value. If `exact`, a float is no `np.float64`."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            same(got[key], want[key], rtol, exact)
    elif isinstance(want, (tuple, list)):
        assert type(got) is type(want) and len(got) == len(want)
        for g, w in zip(got, want, strict=True):
            same(g, w, rtol, exact)
    elif isinstance(want, (np.ndarray, np.generic, int, float, complex)):
        assert not exact or type(got) is type(want), f"{got!r} is not of the type of {want!r}"
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "fc":
            tolerance = max(rtol, 100 * np.finfo(want.dtype).eps)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance / 10)
        else:
            np.testing.assert_array_equal(got, want)
    else:
        assert got == want


def runs_python_from(filename, call):
    """Whether any Python code of this file runs during the call."""
    seen = set()
    sys.setprofile(lambda frame, event, _: event == "call" and seen.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return filename in seen


def agree(f, *calls, compiles=1, native=True, **options):
    """Compiled and plain `f` return the same and leave the same in their arguments, natively."""
    compiled = qiln.jit(f, **options)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with warnings.catch_warnings(
            action="error" if native else "ignore", category=qiln.PerformanceWarning
        ):
            got = compiled(*ours)
        same(got, f(*theirs), exact=True)
        same(ours, theirs, exact=True)
    assert compiled.asm
    again = copy.deepcopy(calls[0])
    assert not runs_python_from(f.__code__.co_filename, lambda: compiled(*again))
    if compiles is not None:
        assert compiled.stats.compiles == compiles


class Corpus:
    """Programs with the calls to try them on: `@corpus.add(args, more_args, ...)`."""

    def __init__(self):
        self.cases = []

    def add(self, *calls, **options):
        def register(f):
            self.cases.append(pytest.param(f, calls, options, id=f.__name__))
            return f

        return register

    def each(self, test):
        return pytest.mark.parametrize(("f", "calls", "options"), self.cases)(test)


def round_trip(program):
    text = str(program)
    again = qiln.parse(text)
    assert str(again) == text
    return again


def every_stage(program):
    """The program, and each other one that the passes make of it, verified and read back."""
    verify(program)
    text, program = str(program), round_trip(program)
    yield program
    for step in PASSES:
        if (result := step(program)) is not program:
            verify(result)
            if (changed := str(result)) != text:
                text, program = changed, round_trip(result)
                yield program


def agree_at_every_stage(f, *calls, **options):
    """`agree`, and the captured program gives the same on NumPy after every pass."""
    agree(f, *calls, **options)
    options = {k: v for k, v in options.items() if k not in ("compiles", "native")}
    for args in calls:
        theirs = copy.deepcopy(args)
        want = f(*theirs)
        for program in every_stage(qiln.capture(f, **options)(*copy.deepcopy(args))):
            if sum(np.size(leaf) for leaf in tree.leaves((args, want))) < 500:
                ours = copy.deepcopy(args)
                same(qiln.evaluate(program, *ours), want)
                same(ours, theirs)


def define(source, name="f"):
    """The function that this text defines, with its source where tracebacks and qiln find it."""
    file = f"<test {hash(source):x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {"np": np, "math": math, "qiln": qiln, "__name__": "__test__"}
    exec(compile(source, file, "exec"), names)
    return names[name]


def listed(text):
    """The pieces of code in a text, which has them on lines and between semicolons."""
    return [piece.strip() for piece in text.strip().replace("\n", ";").split(";")]


def expression(params, text):
    return define(f"def f({params}):\n    return {text}\n")


def outcome(function, args):
    """What a call gives and leaves in a copy of its arguments, or the exception that it raises."""
    args = copy.deepcopy(args)
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*args), args
    except Exception as error:
        return error


def same_outcome(got, want, rtol=1e-9):
    if isinstance(want, Exception):
        kind = next(k for k in type(want).__mro__ if k.__module__ == "builtins")
        assert isinstance(got, kind), f"expected {want!r}, got {got!r}"
    elif isinstance(got, Exception):
        raise got
    else:
        same(got, want, rtol, exact=True)


def behaves_alike(f, *calls, compile=qiln.jit):
    """Like `agree`, for calls that may raise."""
    compiled = compile(f)
    for args in calls:
        same_outcome(outcome(compiled, args), outcome(f, args))
    return compiled


def agree_in_python(f, *calls):
    """Like `agree`, with some of the function left to Python, as a warning says."""
    compiled = qiln.jit(f)
    with pytest.warns(qiln.PerformanceWarning):
        for args in calls:
            ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
            same((compiled(*ours), ours), (f(*theirs), theirs), exact=True)


def central_difference(f, x, *rest, step=1e-6):
    """The Jacobian of plain `f` in its first argument, output axes first."""
    x = np.asarray(x, dtype=float)

    def at(delta):
        return np.asarray(f((x + delta)[()], *copy.deepcopy(rest)))

    steps = step * np.eye(x.size).reshape(x.size, *x.shape)
    columns = [(at(d) - at(-d)) / (2 * step) for d in steps]
    return np.stack(columns, axis=-1).reshape(columns[0].shape + x.shape)


def close(got, want):
    """Equal as far as finite differences can tell."""
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7, strict=True)
