"""Every native function against NumPy, on every dtype and on edge values.

Results must agree in value, dtype, layout and aliasing, and so must what is left in the arguments.
Each case compiles once for each dtype and form of its operands. `FUZZ_EDGES` says how many of those
to try, in an order that `FUZZ_SEED` shuffles. There are 39 at most.
"""

import ast
import itertools
import math
import os
import random
import warnings
from functools import cache

import numpy as np
import pytest
from edge_cases import EXACT, EXCUSED, FACTORED, SUMMED, TIED
from oracle import expression

import qiln
from qiln.ir import DTYPE_NAMES
from qiln.trace.core import ATTRIBUTES, rule_for

CASES = [*EXACT, *TIED, *SUMMED, *FACTORED]
TRIES, SEED = int(os.environ.get("FUZZ_EDGES", 2)), os.environ.get("FUZZ_SEED", "0")
SHAPES = {
    "C": [(3, 3)] * 12 + [(4, 2)] * 12 + [(2, 5), (3, 70), (0, 3), (3, 0), (0, 0)],
    "F": [(3, 3)] * 4 + [(4, 2), (3, 70)],
    "single": [(1, 1)] * 16,
}
inf, nan = math.inf, math.nan


@cache
def edge_values(dtype, extreme):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 64, 100, -1, -2, -7, high - 1, high]
        values += [low, low + 1] if extreme or dtype.itemsize < 8 else []
        return np.array([v for v in dict.fromkeys(values) if v >= low], dtype)
    values, limits = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, inf, -inf, nan], np.finfo(dtype)
    if dtype.kind == "c":
        # Whether a product of huge parts overflows depends on whether its multiply-add is fused.
        parts = [(-0.0, -0.0), (0, 2), (-3, 4), (0.5, -0.25), (1, inf), (-inf, inf), (2, nan)]
        values += [complex(*pair) for pair in (*parts, (inf, nan), (nan, -inf))]
    elif extreme:
        values += [limits.max, limits.min, limits.tiny, limits.smallest_subnormal]
    return np.array(values, dtype)


def operands(source, names, dtype, form):
    """Sets of arguments: ordinary ones, mixtures with edge values, and all pairs of those."""
    rng, edges = np.random.default_rng(0), edge_values(dtype, source not in SUMMED)

    def draw(shape, share):
        values = np.asarray(rng.integers(0 if dtype.kind in "bu" else -9, 10, shape))
        if dtype.kind in "fc":
            values = values / 4 + (1j * rng.integers(-4, 5, shape) if dtype.kind == "c" else 0)
        values = np.asarray(values % 2 if dtype.kind == "b" else values, dtype)
        values = np.where(rng.random(shape) < share, rng.choice(edges, shape), values)
        return np.asarray(values, order="F" if form == "F" else "C")

    def sample(rows, columns, share, **given):
        count = dtype.type if dtype.kind in "iu" else int
        shapes = {"a": columns, "b": columns, "m": (rows, columns), "w": (rows, columns)}
        shapes |= {"x": (), "y": ()}
        found = {name: draw(shape, share)[()] for name, shape in shapes.items()} | given
        # Twice the largest count no longer fits in the smallest dtype.
        found |= {"n": count(100 if columns > 9 else rng.integers(7)), "k": count(rng.integers(4))}
        found |= {"p": found["x"].item(), "q": found["y"].item()}
        found["i"] = rng.integers(max(columns, 1), size=columns)
        if "s" in names:
            found["s"] = draw((columns, columns), share)
            if source in FACTORED:
                found["s"][np.diag_indices(columns)] = True if dtype.kind == "b" else 100
                found["s"] *= np.tri(columns, dtype=bool) | (dtype.kind != "b")
        return [found[name] for name in names]

    for number, shape in enumerate(SHAPES[form]):
        if 0 in shape and "empty" in EXCUSED.get(source, ()):
            continue
        if source not in FACTORED:
            yield sample(*shape, (0, 0.3, 1, 0.6)[number % 4])
        elif max(shape) < 9:
            yield sample(*shape, 0)
    if form == "C" and source not in FACTORED:
        pairs = np.array(list(itertools.product(edges, repeat=2)), dtype)
        if set(names) <= set("xypqnk"):
            yield from (sample(2, 2, 0, x=x, y=y) for x, y in pairs)
        elif set(names) <= set("ab"):
            yield sample(2, len(pairs), 0, a=pairs[:, 0].copy(), b=pairs[:, 1].copy())


def outcome(function, args, is_valid=False):
    args = [arg.copy("K") if isinstance(arg, np.ndarray) else arg for arg in args]
    try:
        with warnings.catch_warnings(action="ignore"):
            if is_valid:
                # A fault in the compiler leaves the code to Python, which would hide it here.
                warnings.filterwarnings("error", "(?s).*compiling it raised")
            return function(*args), args
    except Exception as error:
        return error, args


def same_numbers(got, want, source, precision):
    if want.dtype.kind not in "fc":
        return repr(got.tolist()) == repr(want.tolist())
    # A result in double precision may have passed through its operands' single precision.
    eps = max(np.finfo(each).eps for each in (want.dtype, precision) if each.kind in "fc")
    is_sum, size = source in SUMMED or source in FACTORED, np.abs(want.astype(complex))
    size = np.where(np.isfinite(size), size, 1)
    bound = 200 * eps * size.max(initial=1) if is_sum else 16 * eps * size
    bound += 4 * np.finfo(want.dtype).smallest_subnormal
    if is_sum and want.dtype.kind == "c":
        # Which parts of a complex sum of infinities are NaN depends on the BLAS.
        got, want = (np.where(np.isfinite(each), each, nan) for each in (got, want))
    for ours, theirs in (got.real, want.real), (got.imag, want.imag):
        equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        if not np.all(equal | (np.abs(ours - theirs) <= bound)):
            return False
    zeros = (want == 0) & (got == 0) & (source in EXACT and want.dtype.kind == "f")
    return np.array_equal(np.signbit(got.real)[zeros], np.signbit(want.real)[zeros])


def differences(got, want, ours, theirs, *context):
    """The aspects in which two results differ. `ours` and `theirs` were the arguments."""
    if isinstance(got, OverflowError) and exceeds_64_bits(context[0], want, *theirs):
        return
    if isinstance(want, Exception):
        kind = next(k for k in type(want).__mro__ if k.__module__ == "builtins")
        if not isinstance(got, kind):
            yield "value"
    elif type(got) is not type(want):
        yield "value"
    elif isinstance(want, tuple | list):
        if len(got) != len(want):
            yield "value"
        for pair in zip(got, want, strict=False):
            yield from differences(*pair, ours, theirs, *context)
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        got, want = np.asarray(got), np.asarray(want)
        with np.errstate(all="ignore"):
            is_alike = (got.dtype, got.shape) == (want.dtype, want.shape)
            if not is_alike or not same_numbers(got, want, *context):
                yield "value"
        if is_alike and layout(got) != layout(want):
            yield "layout"
        if aliasing(got, ours) != aliasing(want, theirs):
            yield "aliasing"
    elif got != want:
        yield "value"


def exceeds_64_bits(source, *values):
    """Python's ints then raise `OverflowError`. `math` makes such ints of NumPy's."""
    kinds = (int, np.uint64) if source.startswith("math.") else (int,)
    return any(
        exceeds_64_bits(source, *value)
        if isinstance(value, tuple | list)
        else type(value) in kinds and not -(2**63) <= value < 2**63
        for value in values
    )


def layout(array):
    """The axes from the outermost in memory to the innermost."""
    axes = [k for k in range(array.ndim) if array.shape[k] > 1 and array.strides[k] and array.size]
    return sorted(axes, key=lambda k: -abs(array.strides[k]))


def aliasing(array, args):
    shared = [isinstance(arg, np.ndarray) and np.shares_memory(array, arg) for arg in args]
    with warnings.catch_warnings(action="ignore"):  # That flag of `broadcast_arrays` is to change.
        return shared, array.flags.writeable


def parameters(source):
    names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    return sorted(name for name in names if len(name) == 1)


def variants(source):
    """The dtypes and forms to try. Those on which NumPy only raises come last."""
    names = parameters(source)
    forms = [
        "C",
        *["single"] * bool(set(names) & set("abmws")),
        *["F"] * bool(set(names) & set("mws")),
    ]
    dtypes = [dtype for dtype in DTYPE_NAMES if dtype.kind not in EXCUSED.get(source, ())]
    found = list(itertools.product(dtypes, forms))
    random.Random(SEED + source).shuffle(found)
    plain, rejected = expression(", ".join(names), source), []
    for variant in found:
        first = next(operands(source, names, *variant))
        if isinstance(outcome(plain, first)[0], TypeError):
            rejected.append(variant)
        else:
            yield variant
    yield from rejected


def faults(source, dtype, form):
    """A description of the first difference in each aspect."""
    names, found = parameters(source), {}
    plain = expression(", ".join(names), source)
    compiled = qiln.jit(plain)
    for args in operands(source, names, dtype, form):
        want, theirs = outcome(plain, args)
        got, ours = outcome(compiled, args, not isinstance(want, Exception))
        aspects = set(differences(got, want, ours, theirs, source, dtype))
        if not isinstance(got, Exception):
            aspects.update(differences(ours, theirs, [], [], source, dtype))
        for aspect in aspects - set(found):
            found[aspect] = f"{aspect} of {source} on {dtype}, {form}: {args}\n{got!r}\n{want!r}"
    return found


@pytest.mark.parametrize("source", CASES)
def test_function(source):
    tried = itertools.islice(variants(source), TRIES)
    found = [text for variant in tried for text in faults(source, *variant).values()]
    assert not found, "\n\n".join(found)


def test_every_native_function_has_a_case():
    nodes = [n for case in CASES for n in ast.walk(ast.parse(case)) if isinstance(n, ast.Attribute)]
    paths = {ast.unparse(node) for node in nodes}
    methods = {node.attr for node in nodes if not ast.unparse(node.value).startswith("np")}
    methods |= {node.attr for node in nodes if isinstance(node.value, ast.Call)}
    missing = {name for name in ATTRIBUTES if hasattr(np.ndarray, name)} - methods
    modules = {"np": np, "np.linalg": np.linalg, "np.add": np.ufunc, "math": math}
    modules["np.lib.stride_tricks"] = np.lib.stride_tricks
    for prefix, module in modules.items():
        named = {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}
        tried = {id(value) for name, value in named.items() if f"{prefix}.{name}" in paths}
        for name, value in named.items():
            rule = rule_for(value)
            is_function = not isinstance(value, type) and rule.implementation
            if (is_function or rule.subscript) and id(value) not in tried:
                missing.add(f"{prefix}.{name}")
    assert not missing - {"np.seterr"}  # That one computes nothing.
