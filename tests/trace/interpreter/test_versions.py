"""What newer versions of Python add. The programs are text, which an older one cannot parse."""

import sys
import warnings

import numpy as np
import pytest
from oracle import agree, agree_at_every_stage, agree_in_python, behaves_alike, define, rand, same
from scenarios import imported

import qiln

CALLS = (rand(3), 2), (rand(4), 3)


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


def test_python_sees_the_annotations_of_a_nested_function():
    def f(x, n):
        kind = complex

        def inner(a: int, /, b, *rest: "float", c: kind = 1) -> list[kind]:
            return a * n

        return inner(x, 0), inner.__annotations__

    agree_in_python(f, *CALLS)


@since(12)
def test_type_parameters():
    source = """
class Box[T]:
    def __init__(self, item: T):
        self.item = item
    def times[U](self, other: U):
        return self.item * other

type Vector = np.ndarray

def f[T](x: Vector, n: T):
    def twice[U: float](a: U) -> U:
        return a * 2
    for _ in range(n):
        x = twice(Box(x).times(n))
    return x
"""
    agree(define(source), *CALLS)


@since(12)
def test_python_makes_the_type_variables_and_aliases_that_are_read():
    source = """
def f(x, n):
    def name[T](): return T.__name__
    def scaled[T](a: T) -> T: return a * n
    type Later = n
    n += 1
    return name(), np.vectorize(scaled)(x), scaled.__type_params__[0].__name__, Later.__value__
"""
    agree_in_python(define(source), *CALLS)


@since(14)
def test_annotations_are_not_evaluated():
    source = """
import dataclasses, typing

@dataclasses.dataclass
class Point:
    a: Missing
    b: Missing = 2.0
    def __post_init__(self):
        self.b += 1

class Pair(typing.NamedTuple):
    a: Missing
    b: Missing

def square(a: Missing) -> Missing:
    return (a * a).sum()

def f(x: Missing, n: Missing[int]) -> Missing:
    def inner(a: Missing) -> Missing:
        b: Missing = a * n
        return b
    @qiln.for_loop(0, n)
    def loop(i: Missing, a: Missing):
        return a + i
    point = Point(inner(x), n)
    return Pair(loop(point.a), point.b).a, qiln.grad(square)(x), qiln.vmap(square)(x)
"""
    agree(define(source), *CALLS)


@since(14)
def test_python_gets_annotations_that_are_still_deferred():
    source = """
from annotationlib import Format, get_annotations

def f(x, n):
    def inner(a: Missing) -> list[int]:
        return a * n
    return np.vectorize(inner)(x), get_annotations(inner, format=Format.STRING)
"""
    agree_in_python(define(source), *CALLS)


@since(14)
def test_placeholders_and_strict_map():
    source = """
from functools import Placeholder as _, partial

def g(a, b, c=1):
    return a - b * c

outside = partial(g, _, 2.0)

def f(x, n):
    inside = partial(g, _, _, n)
    products = list(map(g, (1, n), (x, 3), strict=True))
    return outside(x, n), partial(inside, x)(3), partial(np.subtract, _, n)(x), products

def too_few(x, n):
    return outside() if n > 2 else list(map(g, (1, n), (x,), strict=True))
"""
    agree(define(source), *CALLS)
    behaves_alike(define(source, "too_few"), *CALLS)


@since(14)
def test_template_strings_and_bare_lists_of_exceptions():
    source = """
def f(x, n):
    template = t"{n} and {x[0]!r:>{n}}"
    try:
        ratio = 1 // (n - 2)
    except ZeroDivisionError, ValueError:
        ratio = None
    return template.strings, template.values, template.interpolations[1].format_spec, ratio
"""
    agree_in_python(define(source), *CALLS)


@since(15)
def test_unpacking_in_comprehensions():
    source = """
def f(x, n):
    return (
        [*x[:i] for i in range(n)],
        sum(*(v, n) for v in x if v > 0),
        tuple(*part for part in ((1, n), [x[0]])),
        {**part for part in ({"a": 1, "b": x}, {"a": n})},
        len({*part for part in ((1, 2), (2, 3))}),
    )

def no_mapping(x, n):
    return {**part for part in ([("a", n)],)}
"""
    agree(define(source), *CALLS)
    behaves_alike(define(source, "no_mapping"), *CALLS)


@since(15)
def test_a_frozendict_is_a_tree():
    source = """
def f(given, n):
    state = first = frozendict(given, count=0)
    for i in range(n):
        state = frozendict(x=state["x"] * given["by"], by=state.get("by"), count=state["count"] + i)
    first |= {"by": n}
    return dict(state), {**first}, "x" in state, [key for key, _ in first.items()]

def writes(given, n):
    given["by"] = n
"""
    frozen = define(source).__builtins__["frozendict"]
    calls = [(frozen(x=x, by=n / 2), n) for x, n in CALLS]
    arguments = [(dict(given), n) for given, n in calls]
    agree_at_every_stage(define(source), *arguments)
    behaves_alike(define(source, "writes"), *calls)

    def total(given):
        return (given["x"] * given["by"]).sum()

    (given, n), _ = calls
    program = qiln.parse(str(qiln.capture(define(source))(given, n)))
    same(qiln.evaluate(program, given, n), define(source)(given, n))
    gradient = qiln.grad(total)(given)
    assert type(gradient) is frozen
    same(dict(gradient), {"x": np.ones(3), "by": given["x"].sum()})


@since(15)
def test_a_lazy_import_happens_only_on_the_path_that_reads_it(tmp_path, monkeypatch):
    for name in ("sure", "unsure", "later"):
        (tmp_path / f"lazily_{name}.py").write_text("def scale(x): return 3 * x\n")
    source = """
        lazy import numpy as np, lazily_unsure, lazily_missing
        lazy from math import pi
        lazy from lazily_sure import scale
        lazy from lazily_later import scale as again

        def native(x, n):
            for _ in range(n):
                x = np.sin(x) * pi
            return scale(x)

        def later(x, n):
            return (again(x) if n > 2 else x) + again(x)

        def rarely(x, n):
            return lazily_unsure.scale(x) if n > 2 else x

        def broken(x, n):
            return lazily_missing.name if n > 2 else x
    """
    module = imported(tmp_path, monkeypatch, "lazy_importer", source)
    agree(module.native, *CALLS)
    assert behaves_alike(module.later, *CALLS).stats.compiles == 1
    behaves_alike(module.broken, *CALLS)
    rarely, x = qiln.jit(module.rarely), rand(3)
    with warnings.catch_warnings(action="ignore"):
        same(rarely(x, 2), x)
        assert "lazily_unsure" not in sys.modules
        same(rarely(x, 3), 3 * x)
    same(rarely(x, 3), 3 * x)
    assert "Python" not in rarely.explain()


def test_an_array_matches_a_sequence_pattern_where_numpy_says_so():
    def f(x):
        match x:
            case [a, b]:
                return a + b
            case [a, b, c]:
                return a * b * c
        return -1.0

    agree(f, (rand(2),), (rand(3),), (rand(4),))
    behaves_alike(f, (np.array(1.0),), (rand(2, 3),))
