import numpy as np
import pytest
from oracle import rand, same

import qiln
import qiln as qp


class SineToCosine(qiln.Interpreter):
    pass


@SineToCosine.register("sin")
def _(self, x):
    return np.cos(x)


def grow(x, steps, sin=np.sin):
    for _ in range(steps):
        x = np.concatenate([x, sin(x[x > 0])])
    return x


def branching(x, steps, sin=np.sin):
    while len(x) < 4 + steps:
        x = np.append(x, sin(x[-1])) if x[-1] > 0.6 else np.append(sin(x), [1.0, 0.5])
    x[0] = sin(x.sum())
    return x


def recursive(x, steps, sin=np.sin):
    return x if steps == 0 else sin(recursive(x, steps - 1, sin))


def saved(x, steps, sin=np.sin):
    return qiln.checkpoint(lambda x: sin(x) * steps)(x)


@pytest.mark.parametrize("f", [grow, branching, recursive, saved])
def test_rules_reach_into_regions_and_compile_once(f):
    program, compiled = qiln.capture(f)(rand(7), 4), qiln.jit(SineToCosine()(f))
    for x, steps in ((np.array([1.0, -1.0]), 1), (rand(3), 3)):
        want = f(x.copy(), steps, np.cos)
        same(SineToCosine().eval(program, x.copy(), steps), want)
        same(compiled(x.copy(), steps), want)
        same(SineToCosine()(program)(x.copy(), steps), want)
        same(qiln.Interpreter().eval(program, x.copy(), steps), f(x.copy(), steps))
    assert compiled.stats.compiles == 1
    same(
        qiln.grad(lambda x: SineToCosine()(f)(x.copy(), 3).sum())(x),
        qiln.grad(lambda x: f(x.copy(), 3, np.cos).sum())(x),
    )


class Counter(qiln.Interpreter):
    def __init__(self):
        self.counts = {"sin": 0, "concatenate": 0}


@Counter.register("*")
def _(self, name, *operands):
    if name in self.counts:
        self.counts[name] += 1
    return NotImplemented


def test_a_rule_runs_as_often_as_its_op():
    counter = Counter()
    same(counter.eval(qiln.capture(grow)(rand(2), 1), rand(3), 3), grow(rand(3), 3))
    assert counter.counts == {"sin": 3, "concatenate": 3}
    counted = counter(grow)
    for _ in range(2):
        same(counted(rand(3), 2), grow(rand(3), 2))
    assert counter.counts == {"sin": 7, "concatenate": 7}
    with pytest.raises(qiln.CompileError, match="inside a recursion"):
        counter(recursive)(rand(3), 2)


def test_attributes_inheritance_and_late_rules():
    class Child(SineToCosine):
        pass

    f = qiln.jit(Child()(lambda x: np.sin(x).sum(axis=1)))
    same(f(rand(2, 3)), np.cos(rand(2, 3)).sum(axis=1))

    @Child.register("reduce")
    def _(self, x, axes):
        return x.max(axis=axes)

    same(f(rand(2, 3)), np.cos(rand(2, 3)).max(axis=1))
    same(SineToCosine()(np.sum)(rand(3)), rand(3).sum())


@pytest.mark.parametrize(
    ("rule", "error"), [(lambda x: x[1:], ValueError), (lambda x: x * 1j, TypeError)]
)
def test_a_rule_must_keep_the_type(rule, error):
    class Wrong(qiln.Interpreter):
        pass

    Wrong.register("sin")(lambda self, x: rule(x))
    for run in (Wrong()(grow), lambda *args: Wrong().eval(qiln.capture(grow)(*args), *args)):
        with pytest.raises(error, match="the result of the rule for sin"):
            run(np.ones(3), 1)


def test_unknown_names():
    with pytest.raises(ValueError, match="Near matches: sin"):
        SineToCosine.register("sine")
    with pytest.raises(ValueError, match="can have no rule"):
        SineToCosine.register("for")


class Native(qiln.Interpreter):
    pass


@Native.register("CNOT")
def _(self, wires):
    qp.H(wires[1])
    qp.CZ(wires)
    qp.H(wires[1])


@Native.register(qp.RX)
def _(self, angle, wires):
    if angle > 0:
        qp.S(wires)
        qp.RY(angle, wires)
        qp.adjoint(qp.S(wires))
    else:
        qp.RX(angle, wires)


@qp.qnode(qp.device("default.qubit", wires=["a", 0, 1, 2]))
def ladder(x):
    qp.H("a")
    for i in range(len(x)):
        qp.ctrl(qp.adjoint(qp.RX), "a")(x[i], i)
        qp.CNOT([i, i + 1])
    return qp.state()


def test_gate_rules():
    x, rewritten = np.array([0.4, -0.7]), Native()(ladder)
    same(rewritten(x), ladder(x))
    same(Native().eval(qiln.capture(ladder)(x), x), ladder(x))
    same(*(qiln.grad(lambda x: f(x).imag.sum())(x) for f in (rewritten, ladder)))
    counts = qp.specs(rewritten)(x).gate_counts
    assert "CNOT" not in counts and counts["CZ"] == 2 and counts["Adjoint(CRY)"] == 1
    with pytest.raises(qiln.CompileError, match="Apply the interpreter first"):
        Native()(qiln.grad(lambda x: ladder(x).imag.sum()))(x)


def test_a_rule_applies_to_an_op_that_the_caller_has_too():
    def f(x, n):
        before, inside = np.sin(x), x
        for _ in range(n):
            inside = SineToCosine()(np.sin)(x)
        return before, inside, SineToCosine()(np.sin)(x), np.sin(x)

    x = rand(3)
    same(qiln.jit(f)(x, 1), (np.sin(x), np.cos(x), np.cos(x), np.sin(x)))


def test_a_rule_for_cnot_serves_a_controlled_x():
    @qp.qnode(qp.device("default.qubit", wires=2))
    def circuit():
        qp.RY(1.0, 1)
        qp.ctrl(qp.X, 1)(0)
        qp.ctrl(qp.X, 1, 0)(0)
        return qp.state()

    same(Native()(circuit)(), circuit())
    counts = qp.specs(Native()(circuit))().gate_counts
    assert counts == {"RY": 1, "Hadamard": 2, "CZ": 1, "MultiControlledX": 1}


def test_a_rule_need_not_take_wires():
    counter = Counter()
    counter.counts = {"CNOT": 0}
    same(counter(ladder)(rand(3)[:2]), ladder(rand(3)[:2]))
    assert counter.counts == {"CNOT": 2}
