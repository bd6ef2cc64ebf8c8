"""What a function reads from outside is never stale, and what it writes there is never lost."""

import copy
import functools
import types
from dataclasses import dataclass

import numpy as np
import pytest
from oracle import agree, behaves_alike, rand, same

import qiln

GAIN = 2.0
TABLE = np.arange(3.0)
CALLS = 0


def test_changed_globals_are_never_stale(monkeypatch):
    f = qiln.jit(lambda x: GAIN * x + TABLE)
    same(f(1.0), 2.0 + TABLE)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    monkeypatch.setitem(globals(), "TABLE", TABLE.copy())
    same(f(1.0), 5.0 + TABLE)
    TABLE[0] = 100
    monkeypatch.setitem(globals(), "GAIN", 7.0)
    same(f(1.0), 7.0 + TABLE)
    assert f.stats.compiles == 2


def test_a_global_that_comes_to_hide_a_builtin(monkeypatch):
    f = qiln.jit(lambda x: abs(x))
    assert f(-2) == 2
    monkeypatch.setitem(globals(), "abs", lambda x: 9)
    assert f(-2) == 9


def test_changed_cells_items_and_helpers_are_never_stale():
    settings, space = {"offsets": [1, 2]}, types.SimpleNamespace(zero=0.0)

    def helper(x, scale=2):
        return x * scale

    def f(x):
        return helper(x) + sum(settings["offsets"]) + np.copysign(1, space.zero)

    compiled = qiln.jit(f)
    changes = [
        lambda: settings["offsets"].append(10),
        lambda: settings.update(offsets=[0.5]),
        lambda: setattr(space, "zero", -0.0),
        lambda: setattr(helper, "__defaults__", (3,)),
        lambda: setattr(helper, "__code__", (lambda x, scale: x - scale).__code__),
    ]
    for change in [lambda: None, *changes]:
        change()
        same(compiled(4), f(4))
    helper = functools.partial(np.power, 3)  # noqa: F811
    same(compiled(4), f(4))


class Shift:
    factor = 1

    def __init__(self, amount):
        self.__amount = amount

    @property
    def amount(self):
        return self.__amount * self.factor

    def __call__(self, x):
        return x + self.amount


class DoubleShift(Shift):
    def __call__(self, x):
        return super().__call__(super().__call__(x))


def test_changed_attributes_and_methods_are_never_stale(monkeypatch):
    f, shift = qiln.jit(lambda stage, x: stage(x)), Shift(1.0)
    assert [f(stage, 0.0) for stage in (shift, Shift(2.0), DoubleShift(2.0))] == [1, 2, 4]
    monkeypatch.setattr(Shift, "factor", 10)
    assert f(shift, 0.0) == 10
    shift.factor = 100
    assert f(shift, 0.0) == 100
    monkeypatch.setattr(Shift, "__call__", lambda self, x: -1.0)
    assert f(shift, 0.0) == -1


def test_a_method_updates_its_object_on_every_call():
    class Oscillator:
        def __init__(self):
            self.time, self.state = 0.0, np.ones(2)

        def step(self, dt):
            self.time += dt
            self.state = self.state * np.cos(self.time)

        compiled_step = qiln.jit(step)

    ours, theirs = Oscillator(), Oscillator()
    for _ in range(5):
        ours.compiled_step(0.5)
        theirs.step(0.5)
    same(vars(ours), vars(theirs))
    assert Oscillator.compiled_step.stats.compiles <= 2


def test_writes_to_globals_and_containers_happen_on_every_call(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    log, totals = [], {"sum": 0.0}

    @qiln.jit
    def f(x):
        global CALLS
        for value in x:
            CALLS += 1
            totals["sum"] += value
        log.append(x.sum())

    for _ in range(3):
        f(np.ones(4))
    assert (CALLS, log, totals) == (12, [4, 4, 4], {"sum": 12})


@dataclass
class Box:
    value: float


def test_one_object_passed_twice():
    def f(first, second):
        first.value += 1
        return second.value

    compiled, box = qiln.jit(f), Box(0.0)
    assert compiled(Box(0.0), Box(0.0)) == 0
    assert compiled(box, box) == 1 == box.value
    assert compiled(Box(0.0), Box(0.0)) == 0


def test_one_array_passed_twice():
    def f(out, source):
        out[0] = 5
        return source[0]

    compiled, a = qiln.jit(f), np.zeros(3)
    assert compiled(np.zeros(3), np.zeros(3)) == 0
    assert compiled(a, a) == 5
    assert compiled(np.zeros(3), np.zeros(3)) == 0


def test_written_arguments_that_partly_overlap_are_refused():
    def f(out, source):
        out[:] = source

    compiled, a = qiln.jit(f), np.arange(8.0)
    compiled(a[::2], a[1::2])
    same(a, np.repeat([1.0, 3, 5, 7], 2))
    with pytest.raises(ValueError, match="overlap"):
        compiled(a[1:], a[:-1])


def test_a_read_only_argument_is_refused_only_when_it_is_written():
    def f(a, writes):
        if writes:
            a[0] = 1

    compiled, frozen = qiln.jit(f), np.zeros(3)
    frozen.flags.writeable = False
    for _ in range(2):
        compiled(frozen, False)
        with pytest.raises(ValueError, match="read-only"):
            compiled(frozen, True)
        compiled(plain := np.zeros(3), True)
        assert (frozen[0], plain[0]) == (0, 1)


def test_arrays_without_axes_are_written_too():
    def f(a):
        a += 1
        a[...] = a * 2
        return a[()]

    agree(f, (np.array(1.5),), (np.array(4.0),))


def test_misaligned_arrays():
    x = np.zeros(41, np.uint8)[1:].view(np.float64)
    x[:] = rand(5)
    same(qiln.jit(lambda x: x * 2)(x), x * 2)


@pytest.mark.parametrize(
    "value", [np.ma.array([1.0]), np.array(["a"]), np.ones(2, np.float16), iter([])]
)
def test_an_argument_of_any_other_type_is_an_object(value):
    assert qiln.jit(lambda payload: payload)(value) is value


def test_a_name_that_is_defined_later(monkeypatch):
    def f(x):
        return LATER if x else 0  # noqa: F821

    compiled = behaves_alike(f, (0,), (1,))
    monkeypatch.setitem(globals(), "LATER", 3)
    assert compiled(1) == 3


def test_what_a_library_reads_or_keeps_is_never_stale():
    space, polynomial = types.SimpleNamespace(a=1), np.poly1d([1.0, 2.0])
    buffer = functools.lru_cache(lambda n: np.zeros(n))

    @qiln.jit
    def f(x):
        buffer(3)[0] += x
        return copy.copy(space).a, polynomial(2.0)

    assert f(1.0) == (1, 4)
    space.a, polynomial.coeffs[0] = 5, 3
    assert (f(1.0), buffer(3)[0]) == ((5, 8), 2)


def test_a_function_that_a_library_wraps_is_never_stale(monkeypatch):
    scaled = np.vectorize(lambda a: a * GAIN)
    f = qiln.jit(lambda x: scaled(x) + scaled(2.0))
    for gain in (2.0, 5.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        same(f(rand(3)), gain * (rand(3) + 2))


def test_single_dispatch_is_followed():
    @functools.singledispatch
    def scale(x):
        return x * GAIN

    scale.register(int, lambda x: -x)
    agree(lambda x, n: (scale(x), scale(n)), (rand(3), 1), (rand(4), 2))


def test_a_set_from_outside_is_a_set_and_no_change_to_it_is_lost():
    def united(members):
        members |= {2}

    agree(lambda members, n: (isinstance(members, set), n in members), ({1, 5}, 5), ({1, 5}, 2))
    for change in (united, lambda members: members.add(2)):
        qiln.jit(change)(members := {1})
        assert members == {1, 2}
