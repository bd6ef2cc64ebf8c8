"""Python objects as run-time values, and the calls into Python that take and give them."""

import gc
import sys
import traceback
import weakref

import numpy as np
import pytest
from native.cpu.hand_built import ANY, HERE, build, evaluated, every_way, natively
from oracle import rand, runs_python_from, same

import qiln
from qiln import ops, transforms
from qiln.analysis import Obstacle
from qiln.api.jit.dumps import as_mlir
from qiln.ir import (
    BOOL,
    DTYPE_NAMES,
    FLOAT64,
    INDEX,
    INT64,
    OBJECT,
    ZERO,
    Builder,
    Const,
    Failure,
    Node,
    Size,
    Type,
    Var,
    VerifyError,
    axis,
)
from qiln.ir.call_guards import MISSING
from qiln.optimize.pipeline import optimize

F64, ONE_OBJECT = Type(FLOAT64), [(OBJECT, 0)]


class Thing:
    pass


def vector(length, dtype=FLOAT64):
    return Type(dtype, (Size.of(length),))


@every_way
@pytest.mark.parametrize("value", [None, [1], (1, 2), np.arange(3), np.array(2), 1.5, object()])
def test_any_object_passes_unchanged(run, value):
    def body(b, x, flag):
        (through,) = ops.host(b, "same", lambda x: [x], [x], ONE_OBJECT)
        ops.define(b, renamed := Var(ANY), through)
        (chosen,) = ops.branch(b, flag, lambda: [renamed], lambda: [ops.empty(b, OBJECT, ())])
        return [x, chosen, chosen]

    f = run(build(body, ANY, Type(BOOL)))
    assert all(result is value for result in f(value, np.True_))
    assert f(value, np.False_)[1:] == (None, None)


def test_a_missing_name_is_no_object():
    with pytest.raises(LookupError):
        natively(build(lambda b, x: [x], ANY))(MISSING)


@every_way
@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_forms_of_operands_and_results(run, dtype):
    seen = []

    def echo(number, scalar, single, array):
        seen.extend([number, scalar, single, array])
        return number, scalar, single, array[::-1]

    def body(b, x, xs):
        backwards = ops.view(b, xs, (2 - Size.of(axis(0)),), xs.shape)
        forms, kinds = ["python", "scalar", "array", "array"], [*[(dtype, 0)] * 3, (dtype, 1)]
        return ops.host(b, "echo", echo, [x, x, x, backwards], kinds, forms=forms)

    xs = np.array([0, 1, -3]).astype(dtype)
    f = run(build(body, Type(dtype), vector(3, dtype)))
    same(f(np.int64(-3).astype(dtype) if dtype != INT64 else -3, xs), (*[xs[2]] * 3, xs))
    assert list(map(type, seen)) == [type(xs[2].item()), dtype.type, np.ndarray, np.ndarray]
    assert seen[0] == xs[2].item() and seen[2].shape == ()
    assert all(a.flags.writeable and a.flags.c_contiguous and a.flags.owndata for a in seen[2:])
    same(seen[3], xs[::-1])


@every_way
@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ((), TypeError, "give must give a tuple or a list of 2 values"),
        (None, TypeError, "a tuple or a list"),
        ((1, None), TypeError, "must give float64 of rank 1, but gave object of rank 0"),
        ((1.5, np.ones(1)), TypeError, "must give int64 of rank 0, but gave float64"),
        ((1, np.ones((1, 1))), TypeError, "of rank 2"),
        ((2**70, np.ones(1)), OverflowError, "too large"),
    ],
)
def test_results_that_do_not_fit(run, given, error, message):
    kinds = [(INT64, 0), (FLOAT64, 1)]
    f = run(build(lambda b: ops.host(b, "give", lambda: given, [], kinds)))
    with pytest.raises(error, match=message):
        f()


@every_way
def test_unusual_results_are_converted(run):
    given = [np.ones((0, 2)), 2, True, np.arange(3, dtype=">f8"), np.int8(4)]
    kinds = [(FLOAT64, 2), (FLOAT64, 0), (INT64, 0), (FLOAT64, 1), (INT64, 0)]
    f = run(build(lambda b: ops.host(b, "give", lambda: given, [], kinds)))
    same(f(), (np.ones((0, 2)), 2.0, 1, np.arange(3.0), 4))


def test_a_call_runs_no_python_of_ours():
    def body(b, x, n):
        kinds, forms = [(OBJECT, 0), (INT64, 0), (FLOAT64, 0)], ["object", "python", "scalar"]
        return ops.host(b, "echo", lambda *a: a, [x, n, Const(1, FLOAT64)], kinds, forms=forms)

    f, seen = natively(build(body, ANY, INDEX)), []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_name))
    try:
        f(None, 1)
    finally:
        sys.setprofile(None)
    assert seen == ["<lambda>"]
    assert runs_python_from(__file__, lambda: f(None, 1))


def test_an_exception_keeps_its_frames_and_gains_the_users_line():
    error = KeyError("k")

    def library():
        raise error

    f = natively(build(lambda b: ops.host(b, "library", library, [])))
    with pytest.raises(KeyError) as caught:
        f()
    assert caught.value is error and error.__context__ is None
    *_, line, last = traceback.extract_tb(error.__traceback__)
    assert ((line.filename, line.lineno, line.name), last.name) == (HERE, "library")


def churn(made, fails_at):
    """Each iteration makes two objects and swaps two carries, around a call that may raise."""

    def make(i):
        if i == fails_at:
            raise KeyError
        made.append(weakref.ref(thing := Thing()))
        return [thing]

    def body(b, first, n):
        def step(i, x, y):
            counter = ops.size(b, i)
            (new,) = ops.host(b, "make", make, [counter], ONE_OBJECT, impure=True)
            ops.host(b, "make", make, [counter], ONE_OBJECT, impure=True)
            is_odd = ops.convert(b, ops.ufunc(b, "bitwise_and", counter, Const(1, INT64)), BOOL)
            return ops.branch(b, is_odd, lambda: [y, new], lambda: [new, new])

        x, y = ops.for_range(b, Size.of(n), [first, first], step)
        ops.check(b, ops.ufunc(b, "less", n, Const(50, INT64)), Failure(ValueError, "too many"))
        return [x, y]

    return build(body, ANY, INDEX)


@every_way
@pytest.mark.parametrize(("n", "fails_at"), [(0, -1), (1, -1), (8, -1), (8, 5), (60, -1)])
def test_no_reference_leaks(run, n, fails_at):
    made, first = [], Thing()
    f, before = run(churn(made, fails_at)), sys.getrefcount(first)
    try:
        results = f(first, n)
    except (KeyError, ValueError):
        results = ()
    assert len(results) == (0 if fails_at >= 0 or n > 50 else 2)
    gc.collect()
    assert {id(ref()) for ref in made if ref()} == {id(x) for x in results if x is not first}
    del results
    assert not any(ref() for ref in made) and sys.getrefcount(first) == before


def test_finalizers_run_in_order_before_the_next_call():
    log = []

    class Noisy:
        def __init__(self, name):
            self.name = name

        def __del__(self):
            log.append(self.name)

    def body(b, n):
        def step(i):
            pair = ops.host(b, "make", lambda: (Noisy("a"), Noisy("b")), [], ONE_OBJECT * 2)
            ops.host(b, "use", lambda a, b: log.append("use"), pair)
            return []

        return ops.for_range(b, Size.of(n), [], step)

    natively(build(body, INDEX))(2)
    assert log == ["use", "a", "b"] * 2


@every_way
def test_recursion_passes_objects(run):
    def body(b, captured, n):
        x, k, result = Var(ANY), Var(INDEX), Var(ANY)

        def deeper():
            (pair,) = ops.host(b, "pair", lambda *a: [a], [captured, x], ONE_OBJECT)
            operands = [pair, ops.size(b, Size.of(k) - 1)]
            return b.emit_several(ops.Recur(0), operands, [ANY])

        with b.inside() as block:
            more = ops.ufunc(b, "greater", k, Const(0, INT64))
            region = block.region([x, k], ops.branch(b, more, deeper, lambda: [x]))
        return b.add(Node(ops.Recursion(0), [ops.empty(b, OBJECT, ()), n], [result], (), [region]))

    assert run(build(body, ANY, INDEX))("c", 2) == (("c", ("c", None)),)


def test_loops_that_handle_objects_stay_on_one_thread():
    def carrying(b, x, n):
        return ops.for_range(b, Size.of(n), [ops.empty(b, OBJECT, ())], lambda i, _: [x])

    program = optimize(build(carrying, ANY, INDEX))
    ((_, remark),) = program.remarks
    assert remark.endswith((Obstacle.USES_OBJECTS.value, Obstacle.CARRIES_OBJECT.value))
    f, x = natively(build(carrying, ANY, INDEX)), Thing()
    assert f(x, 10**6) == (x,) and f(x, 0) == (None,)


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        (lambda b, x: [b.emit(ops.Select(), [Const(1, BOOL), x, x], ANY)], "no objects"),
        (lambda b, x: [ops.empty(b, OBJECT, (Size.of(2),))], "no arrays of objects"),
        (lambda b, x: ops.host(b, "f", print, [x], forms=["python"]), "does not fit"),
        (lambda b, x: ops.host(b, "f", print, [x], forms=[]), "each operand has a form"),
        (lambda b, x: [ops.load(b, Const(1, INT64), F64, False)], "from an object"),
    ],
)
def test_the_verifier_keeps_objects_in_their_place(body, rule):
    with pytest.raises(VerifyError, match=rule):
        build(body, ANY)


@pytest.mark.parametrize("format", ["mlir", "qasm3", "qir"])
def test_an_export_names_the_call(format):
    def body(b, shared):
        value = ops.load(b, shared, F64, False)
        ops.store(b, shared, (), value, False)
        return ops.host(b, "scipy.stats.rvs", print, [shared], ONE_OBJECT, impure=True)

    program = build(body, ANY)
    with pytest.raises(qiln.CompileError, match=r"cannot export scipy\.stats\.rvs"):
        qiln.export(program, format)(np.zeros(()))
    dump = as_mlir(program)
    assert all(part in dump for part in ("!qiln.object", "qiln.load", "qiln.store", "qiln.host"))


def test_an_interpreter_sees_objects_as_they_are():
    class Watching(qiln.Interpreter):
        pass

    seen = []
    Watching.register("*")(lambda self, name, *args: seen.append(args) or NotImplemented)
    program = build(lambda b, x: ops.host(b, "same", lambda x: [x], [x], ONE_OBJECT), ANY)
    ragged = [[1], [2, 3]]
    assert Watching().eval(program, ragged)[0] is seen[0][0] is ragged


# Transformations


def with_gradient(b, body, x):
    """`body(builder)` and its gradient in `x`."""
    primal, forward, tangent = Builder(), Builder(), Var(x.type)
    primal.location = b.location
    y = body(primal)
    (slope,) = transforms.jvp(forward, primal.block.nodes, {x: tangent}, [y])
    known, linear = transforms.split(forward.block.nodes, [tangent], [slope], [y])
    b.block.nodes += known
    return [y, *transforms.transpose(b, linear, [Const(1, FLOAT64)])]


@every_way
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_derivative_runs_each_impure_call_once(run, is_checkpointed):
    def draw(state):
        state.append(len(state) + 2.0)
        return state, state[-1]

    def product(b, x, state, n):
        def step(i, y, state, token):
            kinds = [(OBJECT, 0), (FLOAT64, 0)]
            state, factor = ops.host(b, "draw", draw, [state], kinds, impure=True)
            (token,) = ops.host(b, "log", lambda *_: [0.0], [y, token], kinds[1:], impure=True)
            is_first = ops.ufunc(b, "equal", ops.size(b, i), Const(0, INT64))
            scaled = ops.ufunc(b, "multiply", y, factor)
            return *ops.branch(b, is_first, lambda: [y, state], lambda: [scaled, state]), token

        def whole():
            return ops.for_range(b, Size.of(n), [x, state, Const(0, FLOAT64)], step)[0]

        return ops.checkpointed(b, whole) if is_checkpointed else whole()

    def body(b, x, state, n):
        return with_gradient(b, lambda inner: product(inner, x, state, n), x)

    state = []
    same(run(build(body, F64, ANY, INDEX))(np.float64(0.5), state, 3), (6.0, 12.0))
    assert state == [2, 3, 4]


@every_way
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_derivative_saves_what_was_loaded(run, is_checkpointed):
    def body(b, x, shared):
        def total(b):
            def step(i, y):
                weights = ops.load(b, shared, x.type, False)
                term = ops.reduce(b, "add", ops.ufunc(b, "multiply", weights, x), [0])
                ops.store(b, shared, (ZERO,), ops.convert(b, ops.size(b, i + 5), FLOAT64), False)
                return [ops.ufunc(b, "add", y, term)]

            def whole():
                return ops.for_range(b, Size.of(3), [Const(0, FLOAT64)], step)[0]

            return ops.checkpointed(b, whole) if is_checkpointed else whole()

        return with_gradient(b, total, x)

    shared = np.array([1.0, 2.0])
    same(run(build(body, vector(2), ANY))(np.ones(2), shared), (18.0, np.array([12.0, 6.0])))
    same(shared, np.array([7.0, 2.0]))


def test_no_derivative_names_the_call_where_it_enters_python():
    def body(b, x):
        def total(b):
            def step(i, y, token):
                kinds = [(FLOAT64, 0)] * 2
                read, token = ops.host(b, "read", print, [token], kinds, impure=True)
                (token,) = ops.host(b, "write", print, [x, token], kinds[:1], impure=True)
                return ops.ufunc(b, "add", y, read), token

            return ops.for_range(b, Size.of(3), [x, Const(0, FLOAT64)], step)[0]

        return with_gradient(b, total, x)

    with pytest.raises(qiln.CompileError, match=r"^write has no derivative"):
        build(body, F64)


def test_code_with_state_is_never_run_again():
    program = build(lambda b: ops.host(b, "clock", print, [], [(FLOAT64, 0)], impure=True))
    assert transforms.has_state(program.body.nodes)
    with pytest.raises(qiln.CompileError, match="clock must run exactly once"):
        transforms.without_prints(program.body.nodes)


def mapped(b, xs, function):
    counter = Var(INDEX)
    with b.inside() as block:
        region = block.region([counter], function(ops.view(b, xs, (Size.of(counter),))))
    return transforms.map_over(b, xs.shape[0], region)


@every_way
def test_a_batch_keeps_impure_calls_in_order(run):
    log = []

    def body(b, xs):
        def each(x):
            kinds = [(FLOAT64, 0)]
            (k,) = ops.host(b, "a", lambda: log.append("a") or [len(log)], [], kinds, impure=True)
            return ops.host(
                b, "b", lambda x, k: log.append("b") or [x + k], [x, k], kinds, impure=True
            )

        return mapped(b, xs, each)

    same(run(build(body, vector(2)))(np.zeros(2)), (np.array([1.0, 3.0]),))
    assert log == ["a", "b", "a", "b"]


@every_way
def test_a_batch_of_objects_runs_in_a_loop(run):
    def body(b, xs):
        def each(x):
            (boxed,) = ops.host(b, "box", lambda x: [[x]], [x], ONE_OBJECT)
            (y,) = ops.host(b, "unbox", lambda boxed: boxed, [boxed], [(FLOAT64, 0)])
            return [ops.ufunc(b, "sin", y)]

        return mapped(b, xs, each)

    same(run(build(body, vector(3)))(rand(3)), (np.sin(rand(3)),))


def test_objects_cannot_be_stacked():
    def body(b, xs):
        return mapped(b, xs, lambda x: ops.host(b, "box", list, [x], ONE_OBJECT))

    with pytest.raises(qiln.CompileError, match="cannot be stacked"):
        evaluated(build(body, vector(3)))
