"""Random programs with mixed types and outside state, against CPython in a twin of their world.

`make fuzz` runs many more, on the debug allocator.
"""

import collections
import contextlib
import io
import itertools
import operator
import os
import queue
import random
import sys
import types
import warnings
from enum import Enum

import numpy as np
import pytest
from mixed_programs import Mixed, in_its_world
from oracle import define

import qiln

BATCH = 25
FIRST_SEED = int(os.environ.get("FUZZ_SEED", 0))
PROGRAMS = int(os.environ.get("FUZZ_PROGRAMS", 0)) or 8 * BATCH


def contents(thing):
    """The parts of a value by name, read without changing it."""
    match thing:
        case tuple() | list() | collections.deque():
            return dict(enumerate(thing))
        case dict():
            return dict(enumerate(itertools.chain(*thing.items())))
        case set():
            return dict(enumerate(sorted(thing)))
        case np.ndarray():
            return {"dtype": str(thing.dtype), "values": repr(thing.tolist())}
        case np.random.Generator():
            return {"state": repr(thing.bit_generator.state)}
        case random.Random():
            return {"state": hash(thing.getstate()[1])}
        case io.StringIO():
            return {"text": thing.getvalue()}
        case queue.SimpleQueue():
            items = [thing.get() for _ in range(thing.qsize())]
            for item in items:
                thing.put(item)
            return dict(enumerate(items))
        case types.GeneratorType():
            return {"locals": thing.gi_frame and repr(thing.gi_frame.f_locals)}
        case itertools.count():
            return {"next": repr(thing)}
    return vars(thing) if hasattr(thing, "__dict__") else {"left": operator.length_hint(thing)}


def facts(roots):
    """The type and value of all that can be reached, and which of it is shared, by path.

    Arrays are known by what they overlap: an array and a view of all of it stand for each other.
    """
    found, paths, arrays = {}, {}, {}

    def visit(path, thing):
        if isinstance(thing, type):
            found[path] = f"class {thing.__name__}"
        elif callable(thing):
            found[path] = "a function"
        elif isinstance(thing, int | float | complex | str | np.generic | np.dtype | Enum | None):
            found[path] = f"{type(thing).__name__} {thing!r}"
        elif id(thing) in paths:
            found[path] = f"the same object as {paths[id(thing)]}"
        else:
            found[path] = type(thing).__name__
            if not isinstance(thing, tuple | np.ndarray):
                paths[id(thing)] = path
            if isinstance(thing, np.ndarray):
                shared = [name for name, array in arrays.items() if np.shares_memory(array, thing)]
                found[f"{path} overlaps"], arrays[path] = shared, thing
            for name, part in contents(thing).items():
                visit(f"{path}.{name}", part)

    for name, root in roots.items():
        visit(name, root)
    return found


class World:
    """A program with outside state of its own. It keeps the arguments and results of all calls."""

    def __init__(self, source, compile=lambda f: f):
        plain = define(in_its_world(source))
        self.names, self.function, self.history = plain.__globals__, compile(plain), []

    def call(self, change, arguments):
        """How it ends, or None if it refuses arrays that overlap, which is a stated difference."""
        with contextlib.suppress(ArithmeticError):  # A kept closure may overflow a NumPy int.
            exec(change, self.names)
        args = eval(arguments, self.names)
        arrays = args[3], self.names["buffer"], self.names["box"].data, *self.names["arrays"]
        overlap = any(
            a is not b and np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)
        )
        try:
            result, ending = self.function(*args), "returned"
        except qiln.CompileError:
            raise
        except Exception as error:
            if overlap and isinstance(error, ValueError) and "overlap" in str(error):
                return None
            # Only the program's own exceptions have the same words in both.
            result = type(error), error.args if isinstance(error, self.names["Stop"]) else None
            ending = f"raised {error!r}"
        self.history.append({"arguments": args, "result": result})
        return ending

    def facts(self):
        swap = self.names["swap"]
        state = {
            name: value
            for name, value in self.names.items()
            if not (name.startswith("__") or isinstance(value, types.ModuleType))
        }
        for number, call in enumerate(self.history):
            state |= {f"call {number} {name}": value for name, value in call.items()}
        return facts({**state, "cell": swap.__closure__[0].cell_contents})


def can_raise(source, calls, warning):
    """Whether the plain program raises what the warning names at its line, given some arguments."""
    raised = set()

    def watch(frame, event, details):
        if event == "exception" and frame.f_code.co_filename == warning.filename:
            raised.add((frame.f_lineno, details[0].__name__))
        return watch

    others = Mixed(random.Random(0))
    for attempt in [calls, *(others.calls() for _ in range(50))]:
        world, before = World(source), sys.gettrace()
        sys.settrace(watch)
        try:
            for call in attempt:
                world.call(*call)
        finally:
            sys.settrace(before)
        if any(n == warning.lineno and f"raised {k}(" in str(warning.message) for n, k in raised):
            return True
    return False


def check(source, calls):
    ours, theirs = World(source, qiln.jit), World(source)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number, call in enumerate(calls):
            want, got = theirs.call(*call), ours.call(*call)
            if got is None:
                break
            same_ending = got.partition("(")[0] == want.partition("(")[0]
            assert same_ending, f"call {number} {got}, but plain Python {want}"
            want, got = theirs.facts(), ours.facts()
            wrong = [
                f"{path}: wanted {want.get(path)}, got {got.get(path)}"
                for path in want | got
                if want.get(path) != got.get(path)
            ]
            assert not wrong, "\n".join([f"after call {number}", *wrong[:6]])
        for warning in list(caught):
            if "compiling it raised" in str(warning.message):
                assert can_raise(source, calls, warning), f"hidden fault: {warning.message}"


@pytest.mark.parametrize("batch", range(FIRST_SEED, FIRST_SEED + PROGRAMS // BATCH))
def test_mixed_programs(batch):
    failures = []
    for number in range(BATCH):
        generator = Mixed(random.Random(f"mixed {batch} {number}"))
        source, calls = generator.source(), generator.calls()
        try:
            check(source, calls)
        except Exception as error:
            script = "".join(f"{change}; f({arguments})\n" for change, arguments in calls)
            failures.append(f"{source}{script}{type(error).__name__}: {error}")
    assert not failures, "\n\n".join(failures)
