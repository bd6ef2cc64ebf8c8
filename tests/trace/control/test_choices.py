"""Lists of objects, indexed at run time."""

import enum

import numpy as np
import pytest
from oracle import Corpus, agree, agree_at_every_stage, behaves_alike, rand, same

import qiln

corpus = Corpus()


class Shift:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, out, source):
        out[:] = source[:] + self.amount


class Scale:
    amount = 3.0

    def __call__(self, out, source):
        out *= self.amount * source


def clear_ends(out, source):
    out[0] = out[-1] = 0


STAGES = [Shift(0.1), Scale(), clear_ends, Shift(0.2)]


def apply_stage(stage, out, source):
    stage(out, source)


@pytest.mark.parametrize("hint", ["unroll", "nounroll", None])
def test_unrolling_never_changes_the_result(hint):
    wrap = getattr(qiln, hint) if hint else lambda loop: loop

    def run(a, b):
        total = 0.0
        for n in wrap(range(len(STAGES))):
            STAGES[n](a, b)
            apply_stage(STAGES[n], b, a)
            total += a.sum()
        for n, stage in enumerate(wrap(STAGES)):
            stage(a, b * n)
        return total

    agree(run, (rand(10), rand(10, seed=1)), (rand(4), rand(4)))


@corpus.add((rand(5), rand(5), np.array([3, 1, -2, 0])), (rand(7), rand(7), np.array([0, 0, 1])))
def schedule_known_at_run_time(a, b, schedule):
    for k in schedule:
        STAGES[k](a, b)
    return STAGES[schedule[0] % 2].amount


class Mode(enum.IntEnum):
    UP = 1
    DOWN = -1


@corpus.add((rand(3), 0), (-rand(4), 1))
def objects_chosen_by_branches(x, k):
    function, label, mode = (np.sin, "up", Mode.UP) if x[0] > 0 else (np.cos, "down", Mode.DOWN)
    extra = None if k else function
    if label == "up" and extra is not None:
        x = extra(x)
    return function(x) * mode + mode.value, label, len(label), ("a", "b")[k]


@corpus.add((0, rand(3)), (2, rand(4)), (-2, rand(4)))
def tables_of_numbers_tuples_arrays_and_lists(k, x):
    di, dj = ((0, 1), (1, 0), (-1, 2))[k]
    arrays = [x, x[1:] * 2, np.ones(5)]
    arrays[k][0] = 9
    neighbours = [[1, 2], [], [0, 1, 2]]
    return (
        di * dj,
        [0.5, x[1], 2.5][k],
        arrays,
        sum(v for v in neighbours[k]),
        {0: 5, 2: 6, -2: 7}[k],
    )


@corpus.each
def test_agrees_with_python(f, calls, options):
    agree_at_every_stage(f, *calls, **options)


class Layer:
    def __init__(self, rows, columns):
        self.weights, self.gain, self.calls = rand(rows, columns, seed=rows), 1 / rows, 0

    def __call__(self, x):
        return np.tanh(x @ self.weights) * self.gain


@pytest.mark.parametrize("kind", ["numbers", "arrays"])
def test_nounroll_code_does_not_grow_with_the_list(kind):
    def size(count):
        shifts = [Shift(0.1 * k) for k in range(count)]
        layers = [Layer(4 + k % 2, 5 - k % 2) for k in range(count)]

        def run(a):
            for n in qiln.nounroll(range(count)):
                if kind == "numbers":
                    shifts[n](a, a)
                else:
                    a = layers[n](a)
            return a

        agree(run, (rand(4),))
        return len(str(qiln.capture(run)(rand(4))).splitlines())

    assert size(400) <= size(4) + 5


def test_the_arrays_of_many_objects_are_read_at_each_call_and_can_be_written():
    layers = [Layer(3, 3) for _ in range(5)]

    def read(x, k):
        x[0] += 1
        return layers[k](x)

    def train(k):
        layers[k].weights *= 2
        layers[k].calls += 1

    compiled = qiln.jit(read)
    compiled(rand(3), 1)
    qiln.jit(train)(1)
    assert [layer.calls for layer in layers] == [0, 1, 0, 0, 0]
    same(layers[1].weights, 2 * layers[0].weights)
    same(compiled(rand(3), 1), read(rand(3), 1))
    assert qiln.jit(lambda k: layers[k].weights)(2) is layers[2].weights
    with pytest.raises(ValueError, match="overlap"):
        compiled(layers[1].weights[0], 1)


def test_list_index_out_of_range():
    behaves_alike(lambda a, k: STAGES[k](a, a), (rand(3), 4), (rand(3), -5), (rand(3), -4))


def test_changed_lists_and_methods_are_never_stale(monkeypatch):
    stages, out = [Shift(1.0)], np.zeros(2)

    @qiln.jit
    def run(a):
        for n in qiln.nounroll(range(len(stages))):
            stages[n](a, a)

    run(out)
    stages[0] = Shift(10.0)
    stages.append(Shift(100.0))
    run(out)
    same(out, np.full(2, 111.0))
    monkeypatch.setattr(Shift, "__call__", lambda self, out, source: out.fill(self.amount))
    run(out)
    same(out, np.full(2, 100.0))


class Backwards:
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, k):
        return self.items[k]

    def __iter__(self):
        return iter(self.items[::-1])


@pytest.mark.parametrize(
    "rows",
    [
        [{1: 5, 0: 7}, {0: 3, 1: 9, 2: 4}],
        [{1, 4}, {2, 3, 7}],
        [[6, 5], {8: 1, 9: 2, 4: 3}],
        [Backwards(1, 2), Backwards(3, 4, 5)],
    ],
)
def test_a_picked_container_is_iterated_in_its_own_way(rows):
    def digits(k):
        total = 0
        for item in rows[k]:
            total = 10 * total + item
        return total

    def unpacked(k):
        first, second = rows[k]
        return first, second

    agree(digits, (0,), (1,))
    behaves_alike(unpacked, (0,), (1,))
