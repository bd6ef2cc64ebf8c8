"""Checks any function against finite differences, the transpose identity and a looped `vmap`."""

import copy
import warnings

import numpy as np
from oracle import PASSES, same

import qiln
from qiln.ir import verify

STEP = 1e-6


class NotSmooth(Exception):
    """Finite differences say nothing here, since the function has a kink or a jump nearby."""


def is_inexact(value):
    return np.asarray(value).dtype.kind in "fc"


def flattened(value):
    """Traceable, unlike the library's own walk over a tree."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple) or (isinstance(value, list) and not isinstance(value[0], float)):
        return [leaf for part in value for leaf in flattened(part)]
    return [np.asarray(value)] if value is not None and is_inexact(value) else []


def over_floats(f, args):
    """`f` as a function from its inexact arguments, and the rest, to a list of arrays."""
    varied = [k for k, arg in enumerate(args) if is_inexact(arg)]

    def g(xs, rest):
        given = [xs[varied.index(k)] if k in varied else rest[k] for k in range(len(rest))]
        return flattened(f(*[x.copy() if isinstance(x, np.ndarray) else x for x in given]))

    rest = tuple(None if k in varied else arg for k, arg in enumerate(args))
    return g, tuple(args[k] for k in varied), rest


def noise(values, seed):
    random = np.random.default_rng(seed)

    def like(value):
        real, imag = random.uniform(-1, 1, (2, *np.shape(value)))
        made = np.asarray(real + 1j * imag if np.iscomplexobj(value) else real)
        made = made.astype(np.asarray(value).dtype)
        return made if isinstance(value, np.ndarray) else type(value)(made[()])

    return type(values)(map(like, values))


def slopes(g, xs, directions, rest):
    """Central differences, once the one-sided ones agree."""

    def at(step):
        with warnings.catch_warnings(action="ignore"):
            return g(tuple(x + step * d for x, d in zip(xs, directions, strict=True)), rest)

    found = []
    for low, middle, high in zip(at(-STEP), at(0.0), at(STEP), strict=True):
        if not low.shape == middle.shape == high.shape:
            raise NotSmooth
        slope = (high - low) / (2 * STEP)
        if not np.all(np.abs(high + low - 2 * middle) / STEP <= 1e-3 * (1 + np.abs(slope))):
            raise NotSmooth
        found.append(slope)
    return found


def pairing(first, second):
    return sum(np.sum(a * b).real for a, b in zip(first, second, strict=True))


def check_order(g, plain, xs, rest, order, compile=qiln.jit):
    def both_modes(xs, directions, weights, rest):
        def h(*xs):
            return g(xs, rest)

        values, tangents = qiln.jvp(h, xs, directions)
        return values, tangents, qiln.vjp(h, *xs)[1](weights)

    def pulled_back(xs, rest):
        return flattened(qiln.vjp(lambda *xs: g(xs, rest[1]), *xs)[1](rest[0]))

    want = plain(xs, rest)
    directions, weights = noise(xs, order), noise(want, order + 10)
    wanted_tangents = slopes(plain, xs, directions, rest)
    values, tangents, cotangents = compile(both_modes)(xs, directions, weights, rest)
    same(values, want, rtol=1e-7)
    for got, slope, value in zip(tangents, wanted_tangents, want, strict=True):
        tolerance = 1e-5 * max(1, np.abs(slope).max(initial=0), 1e-3 * np.abs(value).max(initial=0))
        np.testing.assert_allclose(got, slope, rtol=0, atol=tolerance, strict=True)
    scale = 1 + sum(np.abs(tangent).sum() for tangent in tangents)
    assert abs(pairing(weights, tangents) - pairing(cotangents, directions)) < 1e-9 * scale
    if order > 1:
        check_order(pulled_back, qiln.jit(pulled_back), xs, (weights, rest), order - 1, compile)


def verified(f):
    """Runs `f` natively, and on NumPy before and after the passes, which all keep the IR valid."""

    def run(*args):
        result = qiln.jit(f)(*args)
        traced = program = qiln.capture(f)(*args)
        for step in PASSES:
            if (changed := step(program)) is not program:
                verify(program := changed)
        for each in (traced, program):
            same(qiln.evaluate(each, *args), result, rtol=1e-7)
        return result

    return run


def check_derivatives(f, *args, order=2, compile=verified):
    g, xs, rest = over_floats(f, args)
    check_order(g, g, xs, rest, order, compile)


def stacked(rows):
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple | list):
        parts = [stacked(column) for column in zip(*rows, strict=True)]
        return type(rows[0])(*parts) if hasattr(rows[0], "_fields") else type(rows[0])(parts)
    return None if rows[0] is None else np.stack(rows)


def check_vmap(f, calls, mapped=None, compile=verified):
    """The arguments at `mapped` come from all the calls, and the others from the first."""
    first = calls[0]
    mapped = range(len(first)) if mapped is None else mapped
    calls = [[(call if k in mapped else first)[k] for k in range(len(first))] for call in calls]
    columns = zip(*calls, strict=True)
    batch = [np.stack(column) if k in mapped else column[0] for k, column in enumerate(columns)]

    def g(*args):
        return f(*[x.copy() if isinstance(x, np.ndarray) else x for x in args])

    with warnings.catch_warnings(action="ignore"):
        want = stacked([f(*copy.deepcopy(call)) for call in calls])
    axes = tuple(0 if k in mapped else None for k in range(len(first)))
    same(compile(qiln.vmap(g, axes))(*batch), want, rtol=1e-7)
