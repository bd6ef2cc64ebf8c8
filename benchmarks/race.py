"""Races qiln against NumPy, Numba, JAX, Catalyst and five simulators, one process at a time.

The peers are installed under `.bench/`. Catalyst pins its own JAX, so it gets an environment of
its own. The exit status is 1 if a peer fails or disagrees, or a target is missed.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path

import workloads
from circuits import TASKS
from kernels import SUITE

HERE = Path(__file__).parent
ENVIRONMENTS = {
    "peers": ["jax", "numba"],
    "catalyst": ["pennylane-catalyst"],
    "simulators": ["pennylane-lightning", "qiskit-aer", "qulacs", "qsimcirq"],
}
PEERS = {
    "numpy": None,
    "numba": "peers",
    "numba_parallel": "peers",
    "jax": "peers",
    "catalyst": "catalyst",
}
SIMULATORS = dict.fromkeys(("lightning", "aer", "qulacs", "qsim"), "simulators")
TIME_LIMIT = 120


def interpreter(environment):
    if environment is None:
        return sys.executable
    folder = HERE.parent / ".bench" / environment
    python = folder / "bin" / "python"
    if not (folder / ".ready").exists():
        print(f"installing {', '.join(ENVIRONMENTS[environment])}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = ["install", "--quiet", "--disable-pip-version-check", *ENVIRONMENTS[environment]]
        subprocess.run([python, "-m", "pip", *install], check=True)
        (folder / ".ready").touch()
    return python


def versions(environment):
    names = ENVIRONMENTS.get(environment, ["qiln", "llvmlite", "numpy"])
    code = f"from importlib.metadata import version; print(*map(version, {names}))"
    numbers = subprocess.check_output([interpreter(environment), "-c", code], text=True).split()
    return ", ".join(map(" ".join, zip(names, numbers, strict=True)))


class Race:
    def __init__(self, peers):
        self.chosen, self.figures, self.problems = peers, {}, []
        self.peers = [name for name in peers if name in PEERS]
        # No entrant may reuse compiled programs, and every one may keep its Python bytecode.
        self.environ = os.environ | {"QILN_CACHE": "0", "PYTHONDONTWRITEBYTECODE": ""}

    def measure(self, name, task):
        command = [
            interpreter((PEERS | SIMULATORS).get(name)),
            HERE / "measure.py",
            name,
            *task.split(),
        ]
        try:
            done = subprocess.run(
                command, env=self.environ, capture_output=True, text=True, timeout=TIME_LIMIT
            )
        except subprocess.TimeoutExpired:
            print(f"{name} did not finish {task} in {TIME_LIMIT} s", file=sys.stderr)
            return {}
        if done.returncode and task.startswith("kernel") and name.startswith("numba"):
            return {}  # Numba refuses much of the kernel suite as it is written.
        if done.returncode:
            self.problems.append(
                f"{name} failed on {task}: {done.stderr.strip().splitlines()[-1:]}"
            )
            return {}
        return json.loads(done.stdout.splitlines()[-1])

    def run(self, task, rounds=1, peers=None):
        """Entrants take turns, and each keeps its best figures."""
        print(f"timing {task}", file=sys.stderr)
        peers = (
            self.peers
            if peers is None
            else [name for name in peers if name in (*self.chosen, "qiln_complex64")]
        )
        for _ in range(rounds):
            for name in ("qiln", *peers):
                figures = self.figures.setdefault((task, name), {})
                for key, value in self.measure(name, task).items():
                    figures[key] = value if key == "result" else min(value, figures.get(key, value))
        ours = self.figures[task, "qiln"].get("result", math.nan)
        for name in peers:
            theirs = self.figures[task, name].get("result")
            gap = 1e-4 if name in ("qsim", "qiln_complex64") else 1e-9
            if theirs is not None and not math.isclose(ours, theirs, rel_tol=gap, abs_tol=gap):
                self.problems.append(f"on {task}, qiln gives {ours} and {name} gives {theirs}")

    def ratio(self, task, key, names):
        """The fastest of these peers' times over qiln's."""
        times = [self.figures.get((task, name), {}).get(key) for name in names]
        ours = self.figures[task, "qiln"].get(key, math.nan)
        return min((time for time in times if time is not None), default=math.nan) / ours

    def row(self, label, task, key):
        ratios = [
            math.nan if name == "numpy" and key != "run" else self.ratio(task, key, [name])
            for name in self.peers
        ]
        cells = ["" if math.isnan(ratio) else times(ratio) for ratio in ratios]
        print(
            "|",
            " | ".join([label, seconds(self.figures[task, "qiln"].get(key, math.nan)), *cells]),
            "|",
        )


def seconds(value):
    scale, unit = next(
        ((s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if value >= s), (1e-9, "ns")
    )
    return f"{value / scale:.3g} {unit}"


def times(ratio):
    if math.isnan(ratio):
        return ""
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2g}x"


def table(*headings):
    print("\n|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")


def kernel_suite(race):
    peers = [name for name in ("numpy", "numba") if name in race.peers]
    for name in SUITE:
        race.run(f"kernel {name}", peers=peers)
    table("kernel", "qiln compiles in", "qiln runs in", *peers)
    columns = [[race.ratio(f"kernel {name}", "run", [peer]) for name in SUITE] for peer in peers]
    for name, *ratios in zip(SUITE, *columns, strict=True):
        ours = (race.figures[f"kernel {name}", "qiln"].get(k, math.nan) for k in ("compile", "run"))
        cells = ["refuses" if math.isnan(ratio) else times(ratio) for ratio in ratios]
        print("|", " | ".join([f"`{name}`", *map(seconds, ours), *cells]), "|")
    means = (statistics.geometric_mean(r for r in column if r > 0) for column in columns)
    print("| geometric mean | | |", " | ".join(map(times, means)), "|")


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
            print("|", " | ".join(cells), "|")


def core(race):
    race.run("start_up", rounds=4)
    race.run("fifty_sizes", rounds=2)
    for task in workloads.ARGUMENTS:
        race.run(task)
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
    leads = [
        ("`map_reduce` against the fastest peer", 2, "map_reduce", "run", race.peers),
        ("`stencil` against NumPy", 3, "stencil", "run", ["numpy"]),
        ("`stencil` against Numba on the same source", 3, "stencil", "run", ["numba"]),
        ("50 sizes against the fastest compiling peer", 3, "fifty_sizes", "total", compiling),
        ("a call of `small` against JAX", 2, "small", "run", ["jax"]),
    ]
    targets = [(label, race.ratio(*what), least, None) for label, least, *what in leads]
    targets += [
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
        print("|", " | ".join([f"`{name}`", *cells, times(cost)]), "|")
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
        print(
            "|", " | ".join([f"`{name}`", *cells, seconds(ours["compile"]), times(compiling)]), "|"
        )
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


def report(race, targets):
    """Each target has a label, the measured ratio, and its least or its greatest value."""
    table("target", "needs", "measured")
    for label, value, least, most in targets:
        if not math.isnan(value):
            print(f"| {label} | {f'≥ {least}' if least else f'≤ {most}'}x | {times(value)} |")
            if not (least or 0) <= value <= (most or math.inf):
                race.problems.append(f"missed: {label}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS | SIMULATORS, default=[*PEERS, *SIMULATORS]
    )
    parts = {part.__name__: part for part in (core, gradients, circuits, kernel_suite, growth)}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    race = Race(options.peers)
    described = [
        versions(each)
        for each in dict.fromkeys([None, *map((PEERS | SIMULATORS).get, race.chosen)])
    ]
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(", ".join(described))
    print("Each ratio is the peer's time over qiln's, so more than 1 means that qiln is faster.")
    for name in options.parts:
        parts[name](race)
    for problem in race.problems:
        print(problem, file=sys.stderr)
    return bool(race.problems)


if __name__ == "__main__":
    sys.exit(main())
