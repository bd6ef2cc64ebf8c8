"""Dependences of nests that are read from IR, and of random ones against a run of them."""

import random
from itertools import combinations

import pytest
from ir_text import Snippet

from qiln import ops
from qiln.analysis.nests import (
    Distance,
    For,
    Statement,
    carries_dependence,
    dependences,
    load,
    may_interchange,
    read_nest,
    references,
)
from qiln.ir import FLOAT64, INDEX, NOWHERE, Size, Type, Var


def copying(write, read, inner="%m"):
    """The nest on `%i` and `%j` that does `a[write] = -a[read]`."""
    snippet = Snippet(f"""
        %r: f64[%n, %m] = for [%n] %a; (%i: i64, %b: f64[%n, %m]) {{
          %s: f64[%n, %m] = for [{inner}] %b; (%j: i64, %d: f64[%n, %m]) {{
            %p: i64 = view %at[%j]; %v: f64 = view %d[{read}]; %w: f64 = negative %v
            %e: f64[%n, %m] = update %d[{write}], %w; yield %e
          }}; yield %s
        }}""")
    return read_nest(snippet.loop).root


def directions(root):
    return {" ".join(each.direction for each in found.distances) for found in dependences(root)}


@pytest.mark.parametrize(
    ("write", "read", "inner", "wanted"),
    [
        ("%i, %j", "%i, %j", "%m", {"= ="}),
        ("%i + 1, %j", "%i, %j + 1", "%m", {"< >"}),
        ("%i, 2*%j", "%i, 2*%j + 1", "%m", set()),
        ("%i, %j", "%j, %i", "%i", set()),
        ("%i, %j", "%j, %i", "%m", {"= =", "< >"}),
        ("%i, 0", "%i, %j + 1", "%m", {"= <"}),
        ("%i, %j", "%i, %p", "%m", {"= =", "= <"}),
        ("0, %i*%m + %j", "0, %i*%m + %j", "%m", {"= ="}),
        ("%i, %j", "%i, %j + %k", "%k", set()),
        ("%i, %j", "%i, %j + 4", "%m - max(%m - 4, 0)", set()),
    ],
)
def test_directions(write, read, inner, wanted):
    assert directions(copying(write, read, inner)) == wanted


def test_distances():
    (found,) = dependences(root := copying("%i + 2, %j", "%i, %j + 1"))
    assert found.source.writes
    assert found.distances == (Distance(2, 2), Distance(-1, -1))
    assert carries_dependence(root)
    assert not carries_dependence(root.inner)
    assert not may_interchange(root, root.inner)


def test_a_kernel_is_a_loop_and_its_total_is_private():
    nest = read_nest(Snippet("""
        %r: f64[%n] = for [%n] %x; (%i: i64, %b: f64[%n]) {
          %t: f64 = kernel<outputs=('add',), axes=(0,)> [%m]; (%j: i64) {
            %v: f64 = view %a[%i, %j]; yield %v
          }
          %e: f64[%n] = update %b[%i], %t; yield %e
        }""").loop)  # fmt: skip
    _, total, _ = nest.root.body
    assert not carries_dependence(nest.root)
    assert carries_dependence(total)
    assert not carries_dependence(total, reorders_sums=True)


@pytest.mark.parametrize(
    "body",
    [
        "%e: f64[%n] = update %b[%i], %y; %v: f64 = view %b[0]; %f: f64[%n] = update %e[1], %v",
        "%f: f64[%n] = update %x[%i], %y",
        "%p: i64 = check_index<axis=0> [%n] %k; %f: f64[%n] = update %b[%p], %y",
    ],
    ids=["old version", "another array", "check"],
)
def test_refused(body):
    text = f"%r: f64[%n] = for [%n] %x; (%i: i64, %b: f64[%n]) {{; {body}; yield %f; }}"
    assert read_nest(Snippet(text).loop) is None


N = Var(INDEX)
ARRAY = Var(Type(FLOAT64, (Size.of(N), Size.of(N))))


def random_item(rng, counters):
    def affine():
        terms = (Size.of(each) * rng.choice([0, 0, 1, 1, -1, 2]) for each in counters)
        return sum(terms, Size.of(rng.randint(-1, 1)) + Size.of(N) * rng.choice([0, 0, 0, 1]))

    if counters and (len(counters) == 3 or rng.random() < 0.4):
        read = load(ARRAY, (affine(), affine()), Var(Type(FLOAT64)))
        negated = read.replace(op=ops.Ufunc("negative"), operands=read.results, sizes=())
        negated = negated.replace(results=[Var(Type(FLOAT64))])
        return Statement(ARRAY, (affine(), affine()), negated.result, (read, negated), NOWHERE)
    ends = [Size.of(N), Size.of(N) // 2 + 1, (Size.of(N) - 1).clamped(), *map(Size.of, counters)]
    start, counter = rng.choice([Size.of(0), *map(Size.of, counters[-1:])]), Var(INDEX)
    body = tuple(random_item(rng, [*counters, counter]) for _ in range(rng.choice([1, 1, 2])))
    return For(counter, start, rng.choice(ends), body, NOWHERE)


def touched(item, values):
    """Each access in the order of a run: its statement, whether it writes, where and when."""
    if isinstance(item, For):
        for value in range(item.start.evaluate(values.get), item.stop.evaluate(values.get)):
            for inner in item.body:
                yield from touched(inner, values | {item.counter: value})
    else:
        for ref in references([item]):
            yield item, ref.writes, [size.evaluate(values.get) for size in ref.element], values


@pytest.mark.parametrize("seed", range(40))
def test_every_dependence_of_a_run_is_reported(seed):
    root = random_item(random.Random(seed), [])
    reported = {}
    for source, sink, distances in dependences(root):
        key = source.statement, source.writes, sink.statement, sink.writes
        reported.setdefault(key, []).append(list(zip(source.loops, distances, strict=False)))

    def covers(limits, early, late):
        gaps = ((late[loop.counter] - early[loop.counter], limit) for loop, limit in limits)
        return all((a is None or a <= gap) and (b is None or gap <= b) for gap, (a, b) in gaps)

    for n in (1, 4, 5):
        for a, b in combinations(touched(root, {N: n}), 2):
            if a[2] == b[2] and (a[1] or b[1]):
                assert any(covers(limits, a[3], b[3]) for limits in reported[*a[:2], *b[:2]])
                assert carries_dependence(root) or a[3][root.counter] == b[3][root.counter]
