"""`load` has value semantics, `store` writes in place, and neither copies more than it must."""

import sys
from pathlib import Path

import numpy as np
import pytest
from native.cpu.hand_built import ANY, build, evaluated, every_way, natively, unoptimised
from oracle import rand, same

from qiln import ops
from qiln.ir import (
    BOOL,
    DTYPE_NAMES,
    FLOAT64,
    INDEX,
    INT64,
    OBJECT,
    ZERO,
    Const,
    Node,
    Size,
    Type,
    Var,
    identity_index,
)
from qiln.native.cpu.executable import Executable
from qiln.native.cpu.loader import runtime
from qiln.optimize.pipeline import optimize

A0, A1 = identity_index(2)
NINE = Const(9, FLOAT64)


def array(*shape, dtype=FLOAT64):
    return Type(dtype, tuple(map(Size.of, shape)))


def total(b, x):
    return ops.reduce(b, "add", x, range(len(x.shape)))


def by_store(b, shared):
    ops.store(b, shared, (A0,), ops.full(b, NINE, (Size.of(4),)), False)


def by_host(b, shared):
    ops.host(b, "fill", lambda shared: shared.fill(9), [shared], clobbers=True)


def in_branch(b, shared):
    (flag,) = ops.host(b, "flag", lambda: [True], [], [(BOOL, 0)])
    ops.branch(b, flag, lambda: by_host(b, shared) or [], list)


def in_loop(b, shared):
    ops.for_range(b, Size.of(4), [], lambda i: ops.store(b, shared, (i,), NINE, False) or [])


@every_way
@pytest.mark.parametrize("write", [by_store, by_host, in_branch, in_loop])
def test_a_loaded_value_does_not_change(run, write):
    def body(b, shared):
        x = ops.load(b, shared, array(4), False)
        tail, doubled = ops.view(b, x, (A0 + 1,), (Size.of(3),)), ops.ufunc(b, "add", x, x)
        squares = ops.reshape(b, ops.load(b, shared, array(4), False), array(2, 2).shape)
        first = total(b, ops.ufunc(b, "sin", x))
        write(b, shared)
        again = ops.load(b, shared, array(4), False)
        later = [total(b, doubled), ops.view(b, tail, (ZERO,)), total(b, ops.ufunc(b, "cos", x))]
        return [x, squares, first, *later, again]

    x, shared = rand(4), rand(4)
    got = run(build(body, ANY))(shared)
    same(got, (x, x.reshape(2, 2), np.sin(x).sum(), 2 * x.sum(), x[1], np.cos(x).sum(), shared))
    assert (shared == 9).all() and not np.shares_memory(got[-1], shared)


@every_way
def test_kernels_do_not_merge_across_a_store(run):
    def body(b, shared, other):
        x = ops.load(b, shared, array(4), False)
        first = total(b, ops.ufunc(b, "multiply", x, other))
        ops.store(b, shared, (ZERO,), NINE, False)
        return [first, total(b, other)]

    same(run(build(body, ANY, array(4)))(np.ones(4), np.ones(4)), (4.0, 4.0))


@every_way
def test_a_loop_that_stores_reads_the_old_value_in_every_iteration(run):
    def body(b, shared):
        x = ops.load(b, shared, array(4), False)
        return ops.for_range(
            b,
            Size.of(4),
            [],
            lambda i: ops.store(b, shared, (i,), ops.view(b, x, (3 - i,)), False) or [],
        )

    run(build(body, ANY))(shared := np.arange(4.0))
    same(shared, np.arange(4.0)[::-1])


@every_way
def test_a_recursive_call_counts_as_a_store(run):
    def body(b, shared):
        k, result = Var(INDEX), Var(Type(FLOAT64))

        def deeper():
            x = ops.load(b, shared, array(4), False)
            doubled = ops.ufunc(b, "add", x, x)
            b.emit_several(ops.Recur(0), [Const(0, INT64)], [result.type])
            return [ops.ufunc(b, "add", ops.view(b, x, (ZERO,)), total(b, doubled))]

        with b.inside() as block:
            more = ops.ufunc(b, "greater", k, Const(0, INT64))
            ends = ops.branch(b, more, deeper, lambda: by_store(b, shared) or [NINE])
        region = block.region([k], ends)
        return b.add(Node(ops.Recursion(0), [Const(1, INT64)], [result], (), [region]))

    same(run(build(body, ANY))(np.ones(4)), (9.0,))


@every_way
def test_an_update_or_a_carry_leaves_the_ndarray_alone(run):
    def body(b, shared):
        x = ops.load(b, shared, array(4), False)
        (filled,) = ops.for_range(b, Size.of(2), [x], lambda i, x: [ops.update(b, x, (i,), NINE)])
        return [ops.update(b, x, (A0,), ops.ufunc(b, "negative", x)), filled]

    same(run(build(body, ANY))(shared := np.ones(4)), (-np.ones(4), np.array([9.0, 9, 1, 1])))
    same(shared, np.ones(4))


@every_way
def test_a_loaded_array_keeps_its_ndarray_alive(run):
    def body(b):
        (shared,) = ops.host(b, "make", lambda: [np.ones(10**5)], [], [(OBJECT, 0)])
        x = ops.load(b, shared, array(10**5), False)
        ops.host(b, "churn", lambda: np.full(10**5, 7.0), [], impure=True)
        return [ops.view(b, x, (Size.of(5),))]

    same(run(build(body))(), (1.0,))


@every_way
@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_any_layout_and_rank_zero(run, dtype):
    def body(b, shared, single):
        x = ops.load(b, shared, array(2, 3, dtype=dtype), True)
        flat = ops.copy(b, ops.reshape(b, x, (Size.of(6),)))
        ops.store(b, shared, (1 - A0, A1), x, True)
        ops.store(b, shared, (ZERO, Size.of(2)), ops.load(b, single, Type(dtype), False), True)
        ops.store(b, single, (), ops.view(b, flat, (Size.of(1),)), False)
        return [flat]

    f = run(build(body, ANY, ANY))
    for pick in (lambda a: a[:2, :3], lambda a: a.T[::-2, 1:], lambda a: a[:3, :2].copy().T):
        shared, single = pick(np.arange(16).reshape(4, 4).astype(dtype)), np.array(0, dtype)
        old, want = shared.copy(), shared[::-1].copy()
        want[0, 2] = 0
        same(f(shared, single), (old.ravel(),))
        same((shared, single), (want, np.array(old[0, 1])))


@every_way
def test_a_store_from_another_view_of_the_same_memory(run):
    def body(b, source, target):
        ops.store(b, target, (A0,), ops.load(b, source, array(4), True), True)
        return []

    memory = np.arange(10.0)
    run(build(body, ANY, ANY))(memory[0:8:2], memory[2:10:2])
    same(memory, np.array([0.0, 1, 0, 3, 2, 5, 4, 7, 6, 9]))


def read_only():
    shared = np.zeros(4)
    shared.flags.writeable = False
    return shared


MISFITS = [
    None,
    [0.0] * 4,
    np.zeros(3),
    np.zeros((2, 2)),
    np.zeros(4, int),
    np.zeros(4, "f4"),
    np.zeros(4, ">f8"),
    np.zeros(8)[::2],
    np.zeros(33, "u1")[1:].view("f8"),
]


@every_way
def test_an_ndarray_that_has_changed_is_an_error(run):
    loads = run(build(lambda b, shared: [ops.load(b, shared, array(4), False)], ANY))
    stores = [
        run(build(lambda b, shared, write=write: write(b, shared) or [], ANY))
        for write in (by_store, in_loop)
    ]
    for f in (loads, *stores):
        for shared in MISFITS:
            with pytest.raises(ValueError, match="Python changed the shape, dtype or layout"):
                f(shared)
    same(loads(read_only()), (np.zeros(4),))
    for f in stores:
        with pytest.raises(ValueError, match="assignment destination is read-only"):
            f(read_only())
        f(shared := np.zeros(4, np.dtype(float, metadata={"unit": "m"})).view(np.recarray))
        assert (shared == 9).all()


@every_way
def test_an_empty_window_may_lie_anywhere(run):
    def body(b, shared, n):
        ops.store(b, shared, (A0 + 4,), ops.full(b, NINE, (Size.of(n),)), False)
        return []

    f = run(build(body, ANY, INDEX))
    f(np.zeros(4), 0)
    with pytest.raises(ValueError, match="Python changed"):
        f(np.zeros(4), 1)


@pytest.mark.parametrize("run", [natively, unoptimised])
def test_only_the_live_view_is_copied(run):
    def body(b, source, target, n):
        def step(i):
            row = ops.view(b, ops.load(b, source, array(n, 8), False), (i, A0), (Size.of(8),))
            ops.store(b, target, (i, ZERO), ops.view(b, row, (Size.of(1),)), False)
            whole = ops.load(b, source, array(n, 8), False)

            def last():
                ops.store(b, target, (i, Size.of(7)), ops.view(b, whole, (i, ZERO)), False)
                return []

            ops.branch(b, ops.ufunc(b, "greater", n, Const(0, INT64)), last, list)
            ops.host(b, "nothing", int, [], clobbers=True)
            ops.store(b, target, (i, Size.of(1)), total(b, row), False)
            return []

        return ops.for_range(b, Size.of(n), [], step)

    program, n = build(body, ANY, ANY, INDEX), 1000
    copied = (
        result.shape
        for node in optimize(program).body.walk()
        if isinstance(node.op, ops.Kernel | ops.Clone)
        for result in node.results
    )
    assert set(copied) == {(), (Size.of(8),)}
    f, source, target = run(program), rand(n, 8), np.zeros((n, 8))
    references, before = sys.getrefcount(source), runtime().state.cloned
    f(source, target, n)
    assert runtime().state.cloned - before <= 128 * n and sys.getrefcount(source) == references
    same(target[:, [0, 1, 7]], np.stack([source[:, 1], source.sum(1), source[:, 0]], 1))


@pytest.mark.parametrize("strided", [False, True])
def test_a_loop_that_only_reads_is_vectorised_and_threaded(strided):
    def body(b, shared, n):
        x = ops.load(b, shared, array(n), strided)

        def step(i, y):
            return [ops.ufunc(b, "add", y, ops.ufunc(b, "sin", ops.view(b, x, (i,))))]

        (y,) = ops.for_range(b, Size.of(n), [Const(0, FLOAT64)], step)
        ops.store(b, shared, (ZERO,), y, strided)
        return [y]

    program = build(body, ANY, INDEX)
    executable = Executable(optimize(program))
    assert not any(isinstance(node.op, ops.Clone) for node in executable.program.body.walk())
    assert all(form.lanes > 1 and form.is_threaded for form in executable.kernels.values())
    assert executable.kernels
    shared = rand(10**6)[:: 1 + strided]
    want = np.sin(shared).sum()
    same(natively(program)(shared, len(shared)), (want,))


def copying(b, source, target, n):
    def step(i):
        element = ops.view(b, ops.load(b, source, array(n), True), (i,))
        ops.store(b, target, (i,), ops.ufunc(b, "add", element, NINE), False)
        return []

    return ops.for_range(b, Size.of(n), [], step)


def halving(b, shared, counts, n):
    """Reads and writes one shared array in a branch, and writes another after it."""

    def step(i, total):
        element = ops.view(b, ops.load(b, shared, array(n), False), (i,))

        def halve():
            ops.store(b, shared, (i,), ops.ufunc(b, "divide", element, Const(2, FLOAT64)), False)
            return []

        ops.branch(b, ops.ufunc(b, "greater", element, Const(0, FLOAT64)), halve, list)
        after = ops.view(b, ops.load(b, shared, array(n), False), (i,))
        seen = ops.view(b, ops.load(b, counts, array(n), False), (i,))
        ops.store(b, counts, (i,), ops.ufunc(b, "add", seen, after), False)
        return [ops.ufunc(b, "add", total, after)]

    return ops.for_range(b, Size.of(n), [Const(0, FLOAT64)], step)


@pytest.mark.parametrize("body", [copying, halving])
def test_a_loop_that_stores_elements_is_vectorised_and_threaded(body):
    executable = Executable(optimize(build(body, ANY, ANY, INDEX)))
    loops = [form for node, form in executable.kernels.items() if isinstance(node.op, ops.Loop)]
    assert [form.is_threaded for form in loops] == [True]
    assert body is copying or loops[0].lanes > 1
    assert not any(isinstance(n.op, ops.Clone | ops.Own) for n in executable.program.body.walk())


@every_way
@pytest.mark.parametrize("shift", [0, 1, 39, 40])
def test_a_loop_sees_its_own_stores_through_any_ndarray(run, shift):
    ours, theirs = rand(80), rand(80)
    run(build(copying, ANY, ANY, INDEX))(ours[:40], ours[shift : shift + 40], 40)
    for i in range(40):
        theirs[shift + i] = theirs[i] + 9
    same(ours, theirs)

    (got,) = run(build(halving, ANY, ANY, INDEX))(ours[:40], ours[shift : shift + 40], 40)
    want = 0.0
    for i in range(40):
        theirs[i] /= 2 if theirs[i] > 0 else 1
        want += theirs[i]
        theirs[shift + i] += theirs[i]
    same((got, ours), (want, theirs))


@pytest.mark.parametrize("run", [natively, unoptimised, evaluated])
def test_the_stores_before_an_error_have_happened(run):
    def body(b, shared, n):
        def step(i):
            x = ops.load(b, shared, array(100), False)
            j = ops.check_index(b, ops.size(b, i + 1), Size.of(100), 0)
            ops.store(b, shared, (i,), ops.view(b, x, (j,)), False)
            return []

        return ops.for_range(b, Size.of(n), [], step)

    with pytest.raises(IndexError):
        run(build(body, ANY, INDEX))(shared := np.arange(100.0), 200)
    same(shared, np.minimum(np.arange(1.0, 101), 99))


@every_way
def test_a_loop_that_does_not_run_needs_no_ndarray(run):
    run(build(copying, ANY, ANY, INDEX))(None, None, 0)


WINDOWS = {
    "whole": ((A0, A1), (6, 5), np.s_[:, :]),
    "rows": ((A0 + 1, A1), (5, 5), np.s_[1:, :]),
    "first rows": ((A0, A1), (5, 5), np.s_[:5, :]),
    "corner": ((A0 + 1, A1 + 1), (5, 4), np.s_[1:, 1:]),
    "other corner": ((A0, A1), (5, 4), np.s_[:5, :4]),
    "upside down": ((5 - A0, A1), (6, 5), np.s_[::-1, :]),
    "mirrored": ((A0, 4 - A1), (6, 5), np.s_[:, ::-1]),
}


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    ("target", "source"),
    [(a, b) for a in WINDOWS for b in WINDOWS if WINDOWS[a][1] == WINDOWS[b][1]],
)
def test_a_computed_value_is_stored_as_if_it_were_whole_first(target, source, strided):
    (to, shape, ours), (index, _, theirs) = WINDOWS[target], WINDOWS[source]

    def body(b, first, second):
        x = ops.view(b, ops.load(b, first, array(6, 5), strided), index, array(*shape).shape)
        ops.store(b, second, to, ops.ufunc(b, "exp", x), strided)
        return []

    f = natively(build(body, ANY, ANY))
    for offset in (0, 1, 5, 30):
        got, want = rand(60), rand(60)
        arrays = [
            [m[k : k + 30].reshape((6, 5), order="CF"[strided]) for k in (0, offset)]
            for m in (got, want)
        ]
        f(*arrays[0])
        arrays[1][1][ours] = np.exp(arrays[1][0][theirs])
        same(got, want)


def test_a_computed_value_goes_straight_into_its_ndarray(script):
    """The process never needs room for a second array."""
    out = script(
        f"""
        import resource, sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        import numpy as np
        from native.cpu.hand_built import ANY, build, natively
        from qiln import ops
        from qiln.ir import FLOAT64, Size, Type, identity_index

        def body(b, shared):
            x = ops.load(b, shared, Type(FLOAT64, (Size.of(1 << 24),)), False)
            ops.store(b, shared, identity_index(1), ops.ufunc(b, "add", x, x), False)
            return []

        f, shared = natively(build(body, ANY)), np.ones(1 << 24)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        f(shared)
        print(shared.min(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.1 * before)
        """
    )
    assert out == "2.0 True\n"


def test_loads_are_not_merged_but_unused_ones_go():
    def body(b, shared):
        ops.load(b, shared, array(4), False)
        return [ops.load(b, shared, Type(FLOAT64), False) for _ in range(2)]

    assert [node.op.name for node in optimize(build(body, ANY)).body.nodes] == ["load", "load"]


def test_the_debug_allocator_finds_no_fault(script, monkeypatch):
    monkeypatch.setenv("QILN_DEBUG_ALLOCATOR", "1")
    folder = str(Path(__file__).parent)
    script(
        f"""
        import pytest
        files = [{folder!r} + name for name in ("/test_objects.py", "/test_shared_arrays.py")]
        subjects = "leak or recurs or loaded or ndarray or view or unusual"
        chosen = "natively and (" + subjects + ") or whole_first"
        raise SystemExit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", chosen, *files]))
        """
    )
