"""Tiling in time gives NumPy's bits, whatever the tiles are, and leaves errors as they were."""

import copy
import os
import random

import numpy as np
import pytest
from oracle import agree_at_every_stage, define, rand

import qiln
from qiln.optimize.stencils import tile_sizes, time_tiles

PROGRAMS = int(os.environ.get("STENCIL_PROGRAMS", "8"))


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tile_sizes, "LEAST_BYTES", 0)
    monkeypatch.setattr(tile_sizes, "LARGE_BYTES", 0)
    monkeypatch.setattr(tile_sizes, "NEAR_BYTES", 1024)
    monkeypatch.setattr(tile_sizes, "MOST_DEPTH", 6)


def loop(*lines):
    step = "".join(f"        {line}\n" for line in lines)
    head = "def f(u, v, w, force, steps):\n    s = 0.5\n    for t in range(steps):\n"
    return define(f"{head}{step}    return u, v, w, s\n")


def arguments(shape, steps, forces=30):
    return (*(rand(*shape, seed=k) for k in range(3)), rand(forces), steps)


def outcome(f, args):
    args = copy.deepcopy(args)
    try:
        results = f(*args)
    except (IndexError, ValueError, ZeroDivisionError) as error:
        results = [type(error).__name__]
    return [np.asarray(value).tobytes() for value in (*results, *args)]


def is_tiled_exactly(f, *calls):
    compiled = qiln.jit(f)
    for args in calls:
        assert outcome(compiled, args) == outcome(f, args), [np.shape(a) or a for a in args]
    return time_tiles.REMARK in compiled.explain()


SMOOTH = "v[1:-1] = 0.3 * (u[:-2] + u[2:]) - 0.2 * v[1:-1]"
CALLS = [
    arguments((rows, 5), steps)
    for rows, steps in [(300, 13), (300, 2), (61, 7), (24, 12), (300, 1), (300, 0), (3, 4), (2, 3)]
]


@pytest.mark.parametrize(
    "lines",
    [
        [SMOOTH, "u, v = v, u"],
        ["w[1:-1] = 0.3 * (u[:-2] + u[2:]) - v[1:-1]", "u, v, w = w, u, v"],
        [SMOOTH, "u[2:-2] = 0.5 * (v[:-4] - v[4:]) + w[2:-2]"],
        ["u[1:-1] = 0.5 * (u[:-2] + u[2:])", "u[0], u[-1] = u[1], 0", "u[:, 0] = u[:, -2]"],
        ["u[0] = force[t]", "u[1:] -= 0.5 * (v[1:] - v[:-1])", "v[:-1] -= 0.5 * (u[1:] - u[:-1])"],
        [SMOOTH, "v[len(v) // 2, 1] += force[t + 1] * s", "s = 0.9 * s + t", "u, v = v, u"],
        ["d = np.tanh(0 * u[1:]) + u[:-1] / 3", "v[1:-1] = d[1:] - d[:-1]", "u, v = v, u"],
        ["g = np.pad(u, 1)", "u[:] = 0.3 * (g[2:, 1:-1] + g[:-2, 2:])", "v[-1] = u[-1]"],
        ["if t % 3:", f"    {SMOOTH}", "u[1:] += 0.1 * v[:-1]"],
    ],
    ids=lambda lines: "; ".join(lines),
)
def test_steps_that_are_tiled(lines):
    assert is_tiled_exactly(loop(*lines), *CALLS)


@pytest.mark.parametrize(
    "line",
    [
        "v[0] = v[-2]",
        "s += v.max()",
        "v[:] = v[::-1]",
        "v[1:] -= v[0]",
        "w[t] = v[5]",
        "s = v[3, 3]",
        "v[int(abs(force[t]) * 9)] = 1",
    ],
)
def test_steps_that_are_left_alone(line):
    assert not is_tiled_exactly(loop(SMOOTH, line, "u[1:] = v[:-1]"), CALLS[0])


def test_one_axis_with_single_elements_as_boundaries():
    f = loop(SMOOTH, "v[0], v[-1] = v[1], 2 * v[-2] - u[-1]", "u, v = v, u")
    assert is_tiled_exactly(f, *(arguments((n,), 11) for n in (1, 2, 9, 100, 3000)))


def test_a_loop_along_the_last_axis(monkeypatch):
    def f(field, mixing, scale):
        last = mixing[1:, :, 0].copy()
        for k in range(1, field.shape[2]):
            pivot = 3 + mixing[1:, :, k] / 3 + last / 7
            field[:, :, k] = (field[:, :, k] + scale * field[:, :, k - 1]) / pivot
            last[:], scale = pivot / 5, 0.9 * scale
        return last, scale

    monkeypatch.setattr(tile_sizes, "COLUMNS", 8)
    shapes = (50, 3, 9), (3, 20, 9), (41, 20, 2), (9, 9, 1)
    calls = [(rand(n, *rest), rand(n + 1, *rest), 0.5) for n, *rest in shapes[::-1]]
    assert is_tiled_exactly(f, *calls, (rand(50, 3, 9), rand(51, 3, 5), 0.5))


def test_a_new_array_in_each_step():
    def f(u, steps):
        old = u
        for _ in range(steps):
            new = np.zeros_like(u)
            new[1:-1] = 0.4 * (u[:-2] + u[2:]) - old[1:-1]
            old, u = u, new
        return u, old

    assert is_tiled_exactly(f, *((args[0], args[-1]) for args in CALLS))


def test_an_error_finds_all_rows_at_the_same_step():
    f = loop(SMOOTH, "v[0] = force[t]", "u[1:] = v[:-1] + w[1:]")
    u, v, w, force, steps = arguments((300, 5), 12)
    calls = (u, v, w, force[:7], steps), (u, v, w[:9], force, steps), (u, v, w[:2], force, steps)
    assert is_tiled_exactly(f, *calls)


def test_checks_that_change_with_the_step_are_rehearsed():
    f = loop(SMOOTH, "s -= 0.0625", "v[7] += 1 / s + 1 / (t - 20)", "u[1:] = v[:-1]")
    assert is_tiled_exactly(f, *(arguments((300, 5), steps) for steps in (7, 8, 12)))


def test_buffers_of_unequal_or_stretched_sizes_and_strided_ones():
    f = loop("d = u[1:] * u[:-1] / 3", "v[1:-1] = d[1:] - d[:-1]", "u, v = v, u")
    u, v, *rest = arguments((300, 6), 5)
    assert is_tiled_exactly(f, (u[:3], v, *rest), (u, v[:200], *rest), (u[:3], v, *rest[:2], 1))
    ours, theirs = ([a.copy() for a in (u, v)] for _ in range(2))
    qiln.jit(f)(ours[0][::2, 1:], ours[1][:150, ::-1][:, 1:], *rest)
    f(theirs[0][::2, 1:], theirs[1][:150, ::-1][:, 1:], *rest)
    assert np.array_equal(ours, theirs)


def test_one_array_as_both_buffers_is_not_written_for_the_caller():
    def f(start, steps):
        u, v = start + 0, start + 0
        for _ in range(steps):
            v[1:-1] = 0.5 * (u[:-2] + u[2:])
            u, v = v, u
        return u, v

    assert is_tiled_exactly(f, (rand(300, 5), 9))


def test_every_stage_evaluates_to_the_same():
    agree_at_every_stage(loop(SMOOTH, "v[0] = v[1]", "u, v = v, u"), arguments((26, 2), 5))


def random_step(choose):
    def window(name, halo):
        shift = choose.randint(-halo, halo)
        return f"{name}[{halo + shift}:{shift - halo or ''}]"

    def value(halo):
        terms = [window(choose.choice("uvw"), halo) for _ in range(choose.randint(1, 3))]
        return f"0.3 * ({' + '.join(terms)})"

    lines = []
    for _ in range(choose.randint(1, 5)):
        a, b, halo = choose.choice("uvw"), choose.choice("uvw"), choose.randint(1, 2)
        near, end = choose.randint(0, 2), choose.choice(["{}", "-1 - {}"])
        sweep = f"{window(a, halo)} {choose.choice(['=', '-='])} {value(halo)}"
        lines += choose.choice(
            [
                [sweep],
                [sweep],
                [f"d = {value(1)} / 3", f"{a}[1:-2] = d[1:] - d[:-1]"],
                [f"{a}[{end.format(0)}] = {b}[{end.format(near)}] * s"],
                [f"{a}[{end.format(near)}, 1] += {b}[{end.format(1)}, 2] * force[t]"],
                [f"{a}[:, 0] = {b}[:, 1]"],
                [f"{a}[-4:-2] = {b}[-{3 + near}:][:2]"],
                ["s = 0.5 * s + 0.1"],
                ["if t % 3 == 1:", f"    {window(a, halo)} = 0.5"],
                [f"{a}[:] = {a} + 0.1 * {b}"],
                [f"{a}[0, 0], {a}[-1, 0] = {b}[{near}, 0], {b}[-2, 0]"],
            ]
        )
    return [SMOOTH, *lines, choose.choice(["pass", "u, v = v, u", "u, v, w = v, w, u"])]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_steps(seed):
    choose = random.Random(seed)
    lines = random_step(choose)
    print(*lines, sep="\n")
    shapes = [(choose.randint(30, 400), choose.choice([3, 8, 40])) for _ in range(8)]
    print(is_tiled_exactly(loop(*lines), *(arguments(s, choose.randint(2, 15)) for s in shapes)))


@pytest.mark.parametrize(
    "source", ["np.random.default_rng(0).random(len(force))[0]", "np.sort(force)[0]"]
)
def test_blocks_do_not_repeat_work_on_whole_arrays(source):
    f = loop(f"{SMOOTH} + {source}", "u, v = v, u")
    assert not is_tiled_exactly(f, CALLS[0])


def test_a_loop_may_count_beyond_the_rows():
    guarded = ["for i in range(len(w) + 90):", "    if i >= 90:", "        w[i - 90] += 1"]
    f = loop(*guarded, SMOOTH, "u, v = v, u")
    assert is_tiled_exactly(f, *CALLS[:3])
