"""Races qiln against NumPy, Numba, JAX, Catalyst and five simulators, one process at a time.

The peers are installed under `.bench/`. Catalyst pins its own JAX, so it gets an environment of
its own, unless `CATALYST_PYTHON` names an interpreter that has it and optax. The exit status is 1
if a peer fails or disagrees, or a target is missed.
"""

import argparse
import math
import platform
import sys
import tempfile
from pathlib import Path

import programs
import workloads
from circuits import DEVICE_TASKS, TASKS
from kernel_race import kernel_suite, plot
from kernels import SUITE
from program_race import arrays, kernel_gradients, loops
from python_calls import LOOPS
from roofline import cores
from runner import HOMES, PEERS, SIMULATORS, Race, versions
from tables import line, report, seconds, table, times


def growth(race):
    table("compiling", "time", "growth of peak memory")
    shapes = {"long_function": "{} lines", "nested_loops": "loops nested {} deep"}
    for (shape, label), sizes in zip(shapes.items(), [(100, 300, 1000), (2, 4, 8)], strict=True):
        for size in sizes:
            task = f"growth {shape} {size}"
            race.run(task, rounds=2, peers=[])
            figures = race.figures[task, "qiln"]
            cells = (
                label.format(size),
                seconds(figures["compile"]),
                f"{figures['memory'] / 1e6:.0f} MB",
            )
            line(*cells)


def calls(race):
    table("each iteration of", "plain Python", "qiln", "more")
    for name in LOOPS:
        rounds = [
            [race.measure(e, f"python_call {name}")["run"] for e in ("numpy", "qiln")]
            for _ in range(2)
        ]
        plain, ours = map(min, zip(*rounds, strict=True))
        line(f"`{name}`", seconds(plain), seconds(ours), f"{(ours - plain) * 1e6:.2f} µs")
        if ours - plain > 1e-6:
            race.problems.append(f"missed: `{name}` costs at most 1 µs more than in plain Python")


def from_disk(race):
    """Starts up with an empty disk cache and then with what that left. Gives the target."""
    with tempfile.TemporaryDirectory() as folder:
        first, *later = (
            race.measure("qiln", "start_up", QILN_CACHE="1", QILN_CACHE_DIR=folder)
            for _ in range(5)
        )
    second = race.figures["from_disk", "qiln"] = min(later, key=lambda figures: figures["total"])
    table("a second process", "start-up", "disk hits", "time in LLVM")
    line("`small`", seconds(second["total"]), str(second["disk_hits"]), seconds(second["llvm"]))
    if any(figures["disk_hits"] != 1 for figures in later):
        race.problems.append("missed: a second process loads `small` from the disk cache")
    label = "a second process, time in LLVM over the first one's"
    return label, second["llvm"] / first["llvm"], None, 0.05


def core(race):
    race.run("start_up", rounds=4)
    race.run("fifty_sizes", rounds=2)
    for task in workloads.ARGUMENTS:
        peers = [*race.peers, *["numba_prange"] * (task == "stencil")]
        race.run(task, rounds=3 if task == "small" else 1, peers=peers)
    table("", "qiln", *race.peers)
    race.row("start-up", "start_up", "total")
    race.row("`small` on 50 sizes, with compilation", "fifty_sizes", "total")
    for key in ("compile", "run"):
        for task in workloads.ARGUMENTS:
            race.row(f"{key} `{task}`", task, key)

    compiling = [name for name in race.peers if name != "numpy"]
    per_element = race.measure("qiln", "scaling")
    spread = max(per_element.values()) / min(per_element.values())
    growth = race.measure("qiln", "peak_growth")["inputs"]
    numba = ["numba", "numba_parallel"]
    leads = [
        ("start-up against the fastest compiling peer", 5, "start_up", "total", compiling),
        ("compiling `small` against the fastest peer", 2, "small", "compile", compiling),
        ("50 sizes against the fastest compiling peer", 3, "fifty_sizes", "total", compiling),
        ("`branchy` against Numba", 0.9, "branchy", "run", numba),
        ("`stencil` against JAX", 1.2, "stencil", "run", ["jax"]),
        ("`stencil` against hand-written `prange` loops", 0.9, "stencil", "run", ["numba_prange"]),
        ("`map_reduce` against the fastest peer", 4, "map_reduce", "run", race.peers),
    ]
    targets = [(label, race.ratio(*what), least, None) for label, least, *what in leads]
    targets += [
        ("a call of `small`, time over Numba's", 1 / race.ratio("small", "run", numba), None, 1),
        from_disk(race),
        ("`map_reduce`, growth of peak memory over its input", growth, None, 0.05),
        ("`indexed_writes`, most over least time per element, 10⁴ to 10⁷", spread, None, 2),
    ]
    report(race, targets)


def gradients(race):
    table(
        "gradient of", "qiln compiles in", "JAX", "qiln runs in", "JAX", "over the function's time"
    )
    targets = []
    for name in workloads.GRADIENTS:
        task = f"gradient {name}"
        # JAX's gradient of an in-place loop takes quadratic time, which is minutes at this size.
        race.run(task, rounds=2, peers=[] if name == "running_mix" else ["jax"])
        ours = race.figures[task, "qiln"]
        leads = [race.ratio(task, key, ["jax"]) for key in ("compile", "run")]
        cost = ours["run"] / ours["function"]
        cells = seconds(ours["compile"]), times(leads[0]), seconds(ours["run"]), times(leads[1])
        line(f"`{name}`", *cells, times(cost))
        if name != "running_mix":
            targets.append((f"gradient of `{name}` against JAX", leads[1], 1, None))
        if name in ("stencil", "perceptron"):
            targets.append((f"gradient of `{name}` over the function", cost, None, 5))
    small, large = (race.measure("qiln", f"gradient_scaling {n}") for n in (10**5, 10**6))
    for key, what in (("run", "time"), ("memory", "memory")):
        label = f"gradient of `running_mix`, {what} per element at 10⁶ over that at 10⁵"
        targets.append((label, large[key] / small[key], None, 1.5))
    plain, saved = (
        race.measure("qiln", f"gradient_memory {how}")["carries"] for how in ("plain", "checkpoint")
    )
    label = f"`deep_loop` under `checkpoint`, memory over its carries ({times(plain)} without)"
    report(race, [*targets, (label, saved, None, 1.25)])


def circuits(race):
    peers, targets = ["lightning", "catalyst", "aer", "qulacs"], []
    table(
        "circuit",
        "qiln",
        *peers,
        "qiln in complex64",
        "qsim over that",
        "qiln compiles in",
        "catalyst",
    )
    for name, (_, _, what, _) in TASKS.items():
        task = f"circuit {name}"
        race.run(task, peers=[*peers, "qiln_complex64", "qsim"])
        ours, single = (race.figures[task, each] for each in ("qiln", "qiln_complex64"))
        compiling = race.ratio(task, "compile", ["catalyst"])
        cells = [seconds(ours["run"]), *(times(race.ratio(task, "run", [peer])) for peer in peers)]
        cells += [
            seconds(single["run"]),
            times(race.ratio(task, "run", ["qsim"]) * ours["run"] / single["run"]),
        ]
        line(f"`{name}`", *cells, seconds(ours["compile"]), times(compiling))
        least = {"value": 4, "gradient": 3, "descent": 20}[what]
        targets.append(
            (f"`{name}` against the fastest peer", race.ratio(task, "run", peers), least, None)
        )
        targets.append((f"compiling `{name}` against Catalyst", compiling, 2, None))
        if what == "value":
            targets.append(
                (f"`{name}`, growth of peak memory over one state", ours["states"], None, 1.2)
            )
    small, large = (
        min(race.measure("qiln", f"circuit layered {n}")["compile"] for _ in range(3))
        for n in (4, 20)
    )
    label = "compiling `layered`, 20 qubits and layers over 4"
    report(race, [*targets, (label, large / small, None, 1.3)])


def device(race):
    table("`layered` in PennyLane", "`qiln.qubit`", "`lightning.qubit`")
    targets = []
    for name, (_, qubits, what, _) in DEVICE_TASKS.items():
        task, label = f"circuit {name}", f"{what} at {qubits} qubits"
        race.run(task, rounds=2, peers=["lightning"], ours="qiln_device")
        lead = race.ratio(task, "run", ["lightning"])
        line(label, seconds(race.figures[task, "qiln"].get("run", math.nan)), times(lead))
        targets.append(
            (f"the device against Lightning, {label}", lead, 1 if qubits < 20 else 5, None)
        )
    report(race, targets)


def training(race):
    race.run("training", rounds=2, peers=["catalyst"])
    ours = race.figures["training", "qiln"]
    table("a training loop with optax", "qiln", "Catalyst")
    targets = []
    for key, label, least in (("compile", "compiling", 2), ("run", "running", 5)):
        lead = race.ratio("training", key, ["catalyst"])
        line(label, seconds(ours.get(key, math.nan)), times(lead))
        targets.append((f"{label} the training loop against Catalyst", lead, least, None))
    report(race, targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS | SIMULATORS, default=[*PEERS, *SIMULATORS]
    )
    everything = core, gradients, circuits, device, training, kernel_suite
    everything += loops, arrays, kernel_gradients, growth, calls
    parts = {part.__name__: part for part in everything}
    parser.add_argument("--parts", nargs="+", choices=parts)
    parser.add_argument(
        "--kernels",
        nargs="+",
        choices=SUITE | programs.PROGRAMS,
        metavar="NAME",
        help="race only these programs",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the kernels' ratios")
    parser.add_argument("--save", type=Path, metavar="FILE.json", help="keep the raw figures")
    options = parser.parse_args()
    homes = {"kernel_suite": SUITE, "loops": programs.LOOPS, "arrays": programs.ARRAYS}
    named = [part for part, names in homes.items() if names.keys() & set(options.kernels or ())]
    chosen = options.parts or named or list(parts)
    if options.plot and "kernel_suite" not in chosen:
        parser.error("--plot needs the part kernel_suite")
    if options.kernels and not {*homes, "kernel_gradients"} & set(chosen):
        parser.error("--kernels needs a part that has such programs")
    for path in (options.plot, options.save):
        if path and not path.parent.is_dir():  # Better now than after the race.
            parser.error(f"there is no folder {path.parent}")
    race = Race(options.peers, options.kernels)
    described = [versions(each) for each in dict.fromkeys([None, *map(HOMES.get, race.chosen)])]
    print(f"{platform.machine()}, {cores()} cores, Python {platform.python_version()}")
    print(", ".join(described))
    print("Each ratio is the peer's time over qiln's, so more than 1 means that qiln is faster.")
    for name in chosen:
        parts[name](race)
        if options.save:
            race.save(options.save)
    if options.plot:
        plot(race, options.plot)
    for problem in race.problems:
        print(problem, file=sys.stderr)
    return bool(race.problems)


if __name__ == "__main__":
    sys.exit(main())
