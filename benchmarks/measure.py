"""One measurement of one entrant, in a process of its own: `measure.py ENTRANT TASK [DETAIL...]`.

Prints a JSON object of seconds, and the `result` that the entrants must agree on.
"""

import importlib
import json
import resource
import runpy
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import circuits
import numpy as np
import workloads

BUDGET = 2.0
"""Seconds to spend on repeated runs, of which the fastest counts."""


class Entrant:
    def __init__(self, name):
        module = importlib.import_module(f"entrants.with_{name}")
        self.module, self.compile = module, module.jit
        self.prepare = getattr(module, "prepare", lambda name: module.jit(getattr(workloads, name)))
        self.prepare_for_every_size = getattr(module, "prepare_for_every_size", self.prepare)
        self.place = getattr(module, "place", lambda argument: argument)
        self.wait = getattr(module, "wait", None)

    def time(self, function, arguments, count=1):
        """The seconds per call, and the result."""
        arguments, wait = [self.place(argument) for argument in arguments], self.wait
        start = perf_counter()
        for _ in range(count):
            result = function(*arguments)
            if wait:
                wait(result)
        return (perf_counter() - start) / count, checksum(result)

    def best(self, function, make_arguments):
        deadline, times = perf_counter() + BUDGET, [self.time(function, make_arguments())[0]]
        count = max(1, int(0.002 / times[0]))
        while len(times) < 3 or perf_counter() < deadline:
            times.append(self.time(function, make_arguments(), count)[0])
        return min(times)


def start_up(name):
    arguments, start = workloads.ARGUMENTS["small"](), perf_counter()
    entrant = Entrant(name)
    function = entrant.prepare("small")
    _, result = entrant.time(function, arguments)
    figures = {"total": perf_counter() - start, "result": result}
    if name == "qiln":
        figures |= {"disk_hits": function.stats.disk_hits, "llvm": function.stats.times["llvm"]}
    return figures


def fifty_sizes(entrant):
    calls = [(workloads.rand(n), workloads.rand(n)[::-1].copy()) for n in range(2, 52)]
    start = perf_counter()
    function = entrant.prepare_for_every_size("small")
    result = sum(entrant.time(function, arguments)[1] for arguments in calls)
    return {"total": perf_counter() - start, "result": result}


def scaling(entrant):
    function = entrant.prepare("indexed_writes")
    sizes = (10**4, 10**5, 10**6, 10**7)
    return {n: entrant.best(function, lambda n=n: (np.ones(n),)) / n for n in sizes}


def python_call(entrant, name):
    """The seconds for each iteration."""
    from python_calls import LOOPS

    function, x = entrant.compile(LOOPS[name]), np.ones(20_000)
    return {"run": entrant.best(lambda x: function(x) or 0, lambda: (x,)) / len(x)}


def peak_memory():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def peak_growth(entrant):
    """How far one `map_reduce` call raises the process's peak memory, in multiples of its input."""
    function, (x,) = entrant.prepare("map_reduce"), workloads.ARGUMENTS["map_reduce"]()
    entrant.time(function, [x[:100_000]])
    before = peak_memory()
    entrant.time(function, [x])
    return {"inputs": (peak_memory() - before) / x.nbytes}


def workload(entrant, task):
    function, make_arguments = entrant.prepare(task), workloads.ARGUMENTS[task]
    first, result = entrant.time(function, make_arguments())
    run = entrant.best(function, make_arguments)
    # Beside a run that is many times longer, the compile time is lost in the noise.
    compiling = {"compile": first - run} if first > 1.25 * run else {}
    return {"run": run, "result": result} | compiling


def gradient(entrant, name):
    make_arguments = workloads.GRADIENTS[name]
    function = entrant.module.gradient(name, make_arguments())
    first, result = entrant.time(function, make_arguments())
    run = entrant.best(function, make_arguments)
    alone = entrant.best(entrant.prepare(name), make_arguments)
    return {"run": run, "compile": first - run, "function": alone, "result": result}


def gradient_scaling(entrant, size):
    """The seconds and the growth of peak memory for each element."""
    function, x = entrant.module.gradient("running_mix", ()), workloads.rand(int(size))
    function(x[:10])
    before = peak_memory()
    function(x)
    memory = peak_memory() - before
    return {"memory": memory / len(x), "run": entrant.best(function, lambda: (x,)) / len(x)}


def gradient_memory(entrant, wrapped):
    """The growth of peak memory, in multiples of the carries of all the iterations."""
    step = (
        entrant.module.checkpoint(workloads.deep_step)
        if wrapped == "checkpoint"
        else workloads.deep_step
    )
    function, x, steps = entrant.module.gradient("deep_loop", ()), workloads.rand(10_000), 400
    function(x[:10], 2, step)
    before = peak_memory()
    function(x, steps, step)
    return {"carries": (peak_memory() - before) / (steps * x.nbytes)}


def kernel(entrant, name, size=None):
    """A checksum of the results and the arguments stands for them.

    An entrant with a `kernel` compiles ahead of time. That returns None if it has no entry, or else
    the function, figures such as its compile time, what makes the function's arguments from the
    kernel's, and what makes the kernel's result and arguments from the function's.
    """
    from kernels import SUITE

    original, make_arguments, usual = SUITE[name]
    size, times = int(size or usual), []
    if not hasattr(entrant.module, "kernel"):
        entry = entrant.compile(original), {}, lambda *given: given, lambda *outcome: outcome
    elif (entry := entrant.module.kernel(original, make_arguments(size))) is None:
        return {}
    function, figures, adapt, restore = entry
    while len(times) < 3 or (sum(times[1:]) < BUDGET / 2 and len(times) < 20):
        arguments = make_arguments(size)
        adapted, start = adapt(*arguments), perf_counter()
        result = function(*adapted)
        if entrant.wait:
            entrant.wait(result)
        times.append(perf_counter() - start)
    run = min(times[1:])
    if hasattr(function, "stats") and "compile" not in figures:
        # The phases miss a little of the first call, so they serve only where the run blurs it.
        clear = times[0] > 5 * run
        figures["compile"] = times[0] - run if clear else sum(function.stats.times.values())
    return figures | {"run": run, "result": checksum(restore(result, arguments))}


def checksum(value):
    if isinstance(value, tuple | list | dict):
        return sum(map(checksum, value.values() if isinstance(value, dict) else value))
    numbers = np.nan_to_num(np.ravel(np.asarray(value)).astype(float), copy=False, posinf=-1)
    return float((np.abs(numbers) * np.linspace(1, 2, len(numbers))).sum())


def growth(entrant, shape, size):
    """What it costs to compile a function of so many lines, or with loops nested so deep."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "generated.py"
        path.write_text(getattr(workloads, shape)(int(size)))
        function, before = entrant.compile(runpy.run_path(str(path))["f"]), peak_memory()
        seconds, _ = entrant.time(function, (workloads.rand(5), workloads.rand(5), 1))
    return {"compile": seconds, "memory": peak_memory() - before}


def circuit(name, task, layers=None):
    """With `layers`, qiln compiles `layered` for that many, and for as many qubits."""
    prepare = importlib.import_module(f"simulators.with_{name}").prepare
    body, qubits, what, make_arguments = (circuits.TASKS | circuits.DEVICE_TASKS)[task]
    arguments = (
        make_arguments() if layers is None else (workloads.rand(int(layers), int(layers), 2),)
    )
    qubits, warm = qubits if layers is None else int(layers), (workloads.rand(2, 3, 2),)
    if (function := prepare(lambda *args: circuits.layered(*args), 3, what, warm)) is None:
        return {}
    function(*warm)
    function, before, times = prepare(body, qubits, what, arguments), peak_memory(), []
    while len(times) < 2 or (sum(times[1:]) < BUDGET and len(times) < 200):
        start = perf_counter()
        result = checksum(np.asarray(function(*arguments)))
        times.append(perf_counter() - start)
    figures = {
        "run": min(times[1:]),
        "result": result,
        "states": (peak_memory() - before) / (16 << qubits),
    }
    if name == "catalyst":  # Its runs are too long for the first to show the compile time.
        start = perf_counter()
        prepare(body, qubits, what, arguments).jit_compile(arguments)
        return figures | {"compile": perf_counter() - start}
    return figures | ({"compile": sum(function.stats.times.values())} if name == "qiln" else {})


def training(name):
    """Adam on a QNode of PennyLane's, from one source for qiln and for Catalyst."""
    import hybrid_programs
    import jax

    jax.config.update("jax_enable_x64", True)
    compiler, entrant = importlib.import_module(name), Entrant(name)
    entrant.time(*hybrid_programs.until_converged(compiler))  # Another program warms the process.
    train, arguments = hybrid_programs.eigensolver(compiler, qubits=6, layers=3, steps=100)
    start = perf_counter()
    # Catalyst's runs are too long for the first to show the compile time. qiln's counts in its own.
    train.jit_compile(arguments) if name == "catalyst" else train(*arguments)
    figures = {"compile": perf_counter() - start, "result": checksum(train(*arguments))}
    return figures | {"run": entrant.best(train, lambda: arguments)}


def main(name, task, *details):
    if task == "start_up":
        return start_up(name)
    if task == "peaks":
        from roofline import peaks

        return peaks()
    if task == "training":
        return training(name)
    if task == "circuit":
        return circuit(name, *details)
    entrant = Entrant(name)
    entrant.compile(lambda x: x + 1)(np.ones(3))  # A warm process has compiled something before.
    tasks = (
        fifty_sizes,
        scaling,
        python_call,
        peak_growth,
        kernel,
        growth,
        gradient,
        gradient_scaling,
        gradient_memory,
    )
    special = {f.__name__: f for f in tasks}
    return special[task](entrant, *details) if task in special else workload(entrant, task)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
