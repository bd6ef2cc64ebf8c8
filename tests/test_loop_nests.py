"""Random loop nests give CPython's results, errors and writes exactly, and the right gradients.

`make fuzz` runs many more. `python tests/test_loop_nests.py FIRST COUNT [KIND ...]` runs the
programs of these seeds, or only those among them that are of these kinds.
"""

import os
import random
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
from loop_nests import KINDS, ROUGH, Nests
from nest_writer import Calls
from oracle import PASSES, define, round_trip
from small_nests import SMALL_NESTS

import qiln
from qiln.ir import verify
from qiln.native.cpu.loader import runtime

THRESHOLDS = {
    "qiln.optimize.stencils.tile_sizes.LEAST_BYTES": 0,
    "qiln.optimize.stencils.tile_sizes.LARGE_BYTES": 0,
    "qiln.optimize.stencils.tile_sizes.NEAR_BYTES": 1024,
    "qiln.optimize.stencils.staging.LEAST_BYTES": 0,
    "qiln.optimize.stencils.staging.BLOCK_BYTES": 256,
    "qiln.optimize.stencils.staging.HALOS": 1,
    "qiln.optimize.stencils.staging.RUN": 3,
    **{f"qiln.optimize.nests.{name}": value for name, value in SMALL_NESTS.items()},
    "qiln.optimize.loops.appends.STRIP": 7,
    "qiln.optimize.loops.elements.MIN_STEPS": 2,
    "qiln.optimize.loops.elements.MIN_ELEMENTS": 2,
    "qiln.optimize.loops.schedule.MIN_GAIN": 0,
    "qiln.optimize.loops.schedule.MIN_LEAF_CYCLES": 0,
    # "qiln.optimize.folder.module.CONSTANT": value,
}
"""Sizes from which a pass acts, and sizes of tiles. Two programs in three get these small ones."""

BATCH = 10
FIRST_SEED = int(os.environ.get("FUZZ_SEED", 0)) * 100_000
PROGRAMS = int(os.environ.get("FUZZ_PROGRAMS", 0)) or 9 * BATCH
CALLS = [
    (60, "plain"), (1500, "plain"), (15_000, "plain"), (1500, "special"),
    (300, "faulty"), (1500, "faulty"), (10_000, "faulty"),
]  # fmt: skip
"""About how many lines CPython runs in each. A loop is threaded from a few thousand on."""

FITS = """
def fits(number):
    if not -2**63 <= number < 2**63:
        raise OverflowError
    return number
"""
allocate = qiln.jit(lambda a: a.copy()) if os.environ.get("QILN_DEBUG_ALLOCATOR") else np.array


class Outcome:
    """What a call returns or raises, and what it leaves in its arguments' memory."""

    def __init__(self, function, arguments):
        self.arguments, self.memory = arguments()
        self.results, self.error = [], None
        try:
            self.results = function(*self.arguments)
        except Exception as error:
            self.error = error

    def is_exact(self):
        """Whether its floats have bits to spare, so that no order of the sums can have rounded."""
        for array in map(np.asarray, [*self.memory, *self.results]):
            if array.dtype.kind == "f":
                finite, bits = array[np.isfinite(array)], np.finfo(array.dtype).nmant - 6
                spare = bits - int(np.frexp(np.abs(finite).max(initial=1))[1])
                if spare < 0 or np.any(np.ldexp(finite, spare) % 1):
                    return False
        return True

    def line(self):
        frames = traceback.extract_tb(self.error.__traceback__)
        return [frame.lineno for frame in frames if frame.name == "f"][-1:]


@contextmanager
def one_thread():
    state = runtime().state
    threads, state.threads = state.threads, 1
    try:
        yield
    finally:
        state.threads = threads


def identical(got, want, what, signed_zeros):
    for k, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert type(ours) is type(theirs), f"{what} {k} is {ours!r}, not {theirs!r}"
        np.testing.assert_array_equal(ours, theirs, f"{what} {k}", strict=True)
        if signed_zeros:
            signs = (np.signbit(each) & (each == 0) for each in (ours, theirs))
            np.testing.assert_array_equal(*signs, f"the signs of the zeros in {what} {k}")


def compare(compiled, want, arguments, calls):
    got = Outcome(compiled, arguments)
    if calls.kinship == "shifted" and "overlap" in str(got.error):
        assert isinstance(got.error, ValueError)
        return
    if want.error is None and got.error is not None:
        raise got.error
    if want.error is not None:
        kind = next(k for k in type(want.error).__mro__ if k.__module__ == "builtins")
        assert isinstance(got.error, kind), f"expected {want.error!r}, got {got.error!r}"
        assert got.line() == want.line(), f"{got.error!r} is not at line {want.line()}"
        assert kind is not IndexError or str(want.error) in str(got.error), (got.error, want.error)
        with one_thread():  # On several, later iterations may have run.
            got = Outcome(compiled, arguments)
    # NumPy's own sums and extremes give either zero.
    signed_zeros = not calls.writer.has_slices
    identical(got.results, want.results, "result", signed_zeros)
    identical(got.memory, want.memory, f"after {want.error!r}, the memory of array", signed_zeros)


def exact_call(plain, calls, budget, kind):
    """Arguments and CPython's outcome. A recurrence that grows too large gets smaller sizes."""
    while budget > 10:
        arguments = calls.make(budget, kind, allocate)
        if (want := Outcome(plain, arguments)).is_exact():
            return arguments, want
        budget //= 6
    return None, None


@contextmanager
def described(arguments):
    try:
        yield
    except Exception as error:
        shown = [getattr(each, "shape", each) for each in arguments]
        error.add_note(f"called with {shown}")
        raise


def check_results(source, calls, seed):
    plain, f = define(source + FITS), define(source.replace("fits(", "("))
    compiled = qiln.jit(f)
    for budget, kind in CALLS + [(300, "empty")] * (seed % 4 == 0):
        arguments, want = exact_call(plain, calls, budget, kind)
        if want is not None:
            with described(want.arguments):
                compare(compiled, want, arguments, calls)
    arguments, want = exact_call(plain, calls, 60, "plain")
    if seed % 5 == 0 and want is not None and want.error is None and not calls.twins:
        program = qiln.capture(f)(*arguments()[0])
        for step in PASSES:
            verify(program := step(program))
        got = Outcome(lambda *args: qiln.evaluate(round_trip(program), *args), arguments)
        if got.error is not None:
            raise got.error
        for ours, theirs in zip(got.results + got.memory, want.results + want.memory, strict=True):
            np.testing.assert_array_equal(ours, theirs, "`evaluate` after the passes")


def check_gradient(source, calls, seed):
    """The oracle is a tiny imaginary step, which has none of the error of a difference."""
    f, names = define(source), calls.writer.parameters
    moved = [names.index(name) for name, array in calls.given.items() if not array.indexes]

    def total(*args):
        values = [*f(*args), *[args[k] for k in moved]]
        return sum([np.sum(value * value) for value in values])

    gradient, rng = qiln.jit(qiln.grad(total, tuple(moved))), np.random.default_rng(seed)
    for budget in (60, 1500, 10_000):
        arguments, want = exact_call(f, calls, budget, "plain")
        if want is None or want.error is not None:
            continue
        args, _ = arguments()
        steps = {k: rng.integers(1, 9, args[k].shape) for k in moved}
        stepped = [a + 2.0**-200 * 1j * steps[k] if k in steps else a for k, a in enumerate(args)]
        slope = np.imag(total(*stepped)) * 2.0**200
        with described(args):
            terms = [each * steps[k] for k, each in zip(moved, gradient(*args), strict=True)]
            scale = sum(np.abs(each).sum() for each in terms) + 1
            np.testing.assert_allclose(sum(map(np.sum, terms)), slope, rtol=0, atol=1e-11 * scale)


def kind_of(seed):
    (kind,) = random.Random(f"kind {seed}").choices(list(KINDS), list(KINDS.values()))
    return kind, kind not in ROUGH and seed % 8 == 7


def failure(seed):
    """What is wrong with the program of this seed, or None."""
    kind, smooth = kind_of(seed)
    writer = Nests(random.Random(seed), smooth)
    source, calls = writer.program(kind), Calls(writer)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for name, value in THRESHOLDS.items() if seed % 3 else ():
            stack.enter_context(mock.patch(name, value))
        try:
            (check_gradient if smooth else check_results)(source, calls, seed)
        except Exception as error:
            layouts = {name: each for name, each in calls.layouts.items() if each != "C"}
            facts = [kind, writer.dtype, "gradient" * smooth, "small thresholds" * bool(seed % 3)]
            facts = ", ".join(map(str, filter(None, [*facts, layouts, calls.kinship, calls.twins])))
            return (
                f"seed {seed}: {facts}\n{source}{''.join(traceback.format_exception_only(error))}"
            )


@pytest.mark.parametrize("first", range(FIRST_SEED, FIRST_SEED + PROGRAMS, BATCH))
def test_loop_nests(first):
    failures = list(filter(None, map(failure, range(first, first + BATCH))))
    assert not failures, "\n\n".join(failures)


def main(first, count, *kinds):
    failed = []
    for seed in range(int(first), int(first) + int(count)):
        kind, smooth = kind_of(seed)
        if not kinds or kind in kinds or (smooth and "gradient" in kinds):
            print(seed, end=" ", flush=True)  # A crash then shows its seed.
            if text := failure(seed):
                failed.append(seed)
                print(f"\n\n{text}")
    print(f"\nfailed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
