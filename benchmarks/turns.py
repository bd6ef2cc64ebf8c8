"""One entrant's turn at a program or a gradient: `turns.py ENTRANT program|gradient_of NAME`.

It compiles, prints a line, and waits for the end of its input, so that several entrants can compile
at once. It then prints a JSON object with the seconds of a run, and a checksum of the result.
"""

import copy
import importlib
import json
import signal
import sys
from time import perf_counter

from kernels import SUITE
from measure import checksum
from programs import PROGRAMS
from programs.gradients import GRADIENTS, size_of

BUDGET, SLOW = 0.5, 1.5
"""The seconds to spend on runs. There are at least three, or two if they take more than `SLOW`."""
TIME_LIMIT = 120


def prepare(entrant, kind, name):
    """The compiled function or None, its arguments, and the positions of those that it writes."""
    if kind == "program":
        entry = PROGRAMS[name]
        arguments = entry.arguments(entry.size)
        return entrant.program(entry, arguments), arguments, entry.writes
    arguments = SUITE[name].arguments(size_of(name))
    function = entrant.gradient_of(SUITE[name].function, GRADIENTS[name].argument, arguments)
    return function, arguments, range(len(arguments))


def run(entrant, function, arguments, writes, budget=BUDGET):
    """The fastest run counts. Each gets new copies of the arguments that it writes."""
    own_copy = getattr(entrant, "own_copy", copy.deepcopy)
    if hasattr(entrant, "own_copy"):  # It is timed on its own arrays.
        arguments = [each if k in writes else own_copy(each) for k, each in enumerate(arguments)]
    times, deadline = [], perf_counter() + budget
    while len(times) < (2 if sum(times) > SLOW else 3) or perf_counter() < deadline:
        result = None
        given = [own_copy(each) if k in writes else each for k, each in enumerate(arguments)]
        start = perf_counter()
        result = function(*given)
        times.append(perf_counter() - start)
    return {"run": min(times), "result": checksum(result)}


def main(name, kind, program):
    signal.alarm(TIME_LIMIT)
    entrant = importlib.import_module(f"entrants.with_{name}")
    function, *call = prepare(entrant, kind, program)
    signal.alarm(0)
    print("ready", flush=True)
    sys.stdin.read()
    signal.alarm(TIME_LIMIT)
    print(json.dumps({} if function is None else run(entrant, function, *call)))


if __name__ == "__main__":
    main(*sys.argv[1:])
