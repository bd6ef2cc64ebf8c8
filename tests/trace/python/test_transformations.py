"""Derivatives, batches, circuits and exports of functions that call into Python."""

import collections
import functools
import io
import itertools
import json
import logging
import queue
import random
import time
import warnings

import networkx as nx
import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.ndimage
import scipy.optimize
import scipy.sparse
import scipy.special
from oracle import central_difference, close, rand, same
from quantum_oracle import node
from scenarios import X, alike, around, scenario
from scipy import stats

import qiln


def test_a_derivative_around_calls_that_it_does_not_pass_through():
    text, log, losses = io.StringIO(), logging.Logger("sim"), []
    log.addHandler(logging.StreamHandler(text))

    def f(x):
        np.random.seed(1)
        for _ in range(3):
            x = np.sin(x) * np.random.uniform(1, 2, len(x))
            log.warning("%s", x.sum())
            losses.append(x.sum())
        return x.sum()

    for transform in (qiln.grad, qiln.jacfwd):
        losses.clear()
        gradient = transform(f)(rand(4))
        assert len(losses) == 3
        close(gradient, central_difference(f, rand(4)))


BOX = queue.SimpleQueue()


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: BOX.put(x * x) or float(BOX.get()), "put"),
        (lambda x: stats.gmean(x * X), "gmean"),
        (lambda x: x * stats.gmean(x * X), "gmean"),
        (lambda x: scipy.integrate.quad(lambda t: t * x, 0, 1)[0], "quad"),
        (lambda x: x + float(f"{x}"), "float"),
    ],
)
def test_a_derivative_through_python_names_the_call(f, name):
    with pytest.raises(qiln.CompileError, match=f"{name}.* has no derivative"):
        qiln.grad(f)(3.0)


def test_a_derivative_through_an_array_that_a_callback_writes_is_refused():
    kept = np.zeros(1)

    def f(x):
        qiln.debug.callback(lambda v: kept.__setitem__(0, v), x * x)
        return kept[0]

    with pytest.raises(qiln.CompileError, match="derivative"):
        qiln.grad(f)(3.0)


def test_a_custom_rule_gives_a_library_its_derivative():
    normal = stats.norm(1, 2)

    @qiln.custom_jvp
    def cdf(x):
        return float(normal.cdf(x))

    cdf.defjvps(lambda t, _, x: t * float(normal.pdf(x)))
    same(qiln.vmap(qiln.grad(cdf))(X), normal.pdf(X))


def test_constants_from_libraries_are_known_to_a_derivative():
    spline, weights = scipy.interpolate.CubicSpline(range(4), X), functools.cache(np.hanning)

    def f(x):
        matrix = scipy.sparse.diags([1.0, 2.0], [0, 1], shape=(4, 4)).toarray()
        scale = (
            spline(1.5) * stats.norm.pdf(0.3) * stats.norm(1, 2).cdf(0) * scipy.special.gamma(3.5)
        )
        return (matrix @ x * weights(4)).sum() * scale

    gradient = qiln.grad(f)
    for _ in range(2):
        close(gradient(X), central_difference(f, X))
        spline.c[:] *= 2


def test_a_circuit_over_a_graph_follows_it():
    pennylane, graph = pytest.importorskip("pennylane"), nx.path_graph(3)

    def body(qp, x):
        for wire in graph.nodes:
            qp.H(wire)
        for i, j in graph.edges:
            qp.IsingZZ(x * graph[i][j].get("weight", 1.0), wires=[i, j])
        qp.RY(random.Random(1).random(), wires=0)
        return qp.expval(qp.X(0))

    ours, theirs = node(qiln, body, 3), node(pennylane, body, 3)
    for _ in range(2):
        assert ours(0.3) == pytest.approx(theirs(0.3)) == qiln.jit(theirs)(0.3)
        graph.add_edge(0, 2, weight=2.0)


def test_a_batch_calls_in_order():
    seen, draws = collections.deque(), random.Random(0)

    def f(x):
        seen.append(x.sum())
        return x * draws.random()

    got = qiln.vmap(f)(np.diag(X))
    draws.seed(0)
    same((got, list(seen)), (np.diag([x * draws.random() for x in X]), list(X)))


def test_an_export_names_the_call():
    with pytest.raises(qiln.CompileError, match=r"time\.time"):
        qiln.export(lambda x: x * time.time(), "mlir")(X)


def test_a_captured_program_calls_python_each_time():
    count = itertools.count()

    def f(x):
        try:
            return x[next(count)]
        except IndexError:
            return None

    program = qiln.parse(str(qiln.capture(f)(X)))
    assert [qiln.evaluate(program, X[:2]), qiln.jit(program)(X[:2]), qiln.jit(program)(X[:2])] == [
        0.5,
        1,
        None,
    ]


@scenario(compiles=1)
def test_objects_as_the_bounds_of_explicit_loops(jit):
    counts = collections.deque([3])

    def f(x):
        doubled = qiln.for_loop(0, counts[0], 1)(lambda i, a: a * 2)(x)
        return doubled, int(qiln.lax.fori_loop(0, counts[0], lambda i, a: a + i, 0))

    return around(functools.partial(jit(f), X), lambda: counts.appendleft(5))


def root(x):
    return scipy.optimize.brentq(lambda t: t * t - x, 0, 9)


def test_vmap_stacks_what_python_gives():
    def f(x):
        pair = scipy.integrate.quad(lambda t: t * x, 0, 1)
        return {
            "root": x * root(x),
            "pair": pair,
            "x": x,
            "row": json.loads("[1]")[0] * np.ones(2, int),
        }

    with pytest.warns(qiln.PerformanceWarning):
        got = qiln.vmap(f, out_axes={"root": 0, "pair": 0, "x": 0, "row": 1})(X)
    alike(got["root"], X**1.5)
    alike((got["pair"][0], got["x"], got["row"]), (X / 2, X, np.ones((2, 4), int)))


@scenario(compiles=1)
def test_lax_takes_what_python_gives(jit):
    held = collections.deque([X, 1, True])

    @jit
    def f(x):
        scanned = qiln.lax.scan(lambda c, v: (c + root(v), root(c)), 1.0, x, reverse=True)
        chosen = qiln.lax.cond(held[2], root, lambda v: v, x[0])
        switched = qiln.lax.switch(held[1], [np.sin, root], x[0])
        ended = qiln.lax.while_loop(lambda v: root(v) > 1.1, root, x[3])
        rows = qiln.lax.scan(lambda c, v: (c + v, c), 0.0, held[0])
        return scanned, chosen, switched, ended, rows, qiln.lax.select(held[2], held[0], -x)

    return f(X)


def test_a_transformation_takes_arguments_that_only_python_can_hold():
    names, masked = np.array(["ab", "c"]), np.ma.masked_less(X, 1)
    slope = qiln.grad(lambda x, names: x * len(names[0]))
    with warnings.catch_warnings(action="ignore", category=qiln.PerformanceWarning):
        assert slope(1.0, names) == qiln.jit(lambda x, names: slope(x, names))(1.0, names) == 2
        alike(qiln.vmap(lambda x, m: x * m.sum(), (0, None))(X, masked), X * masked.sum())
        assert qiln.grad(lambda x, items: x * sum(items))(1.0, [0.5] * 300) == 150
