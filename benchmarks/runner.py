"""Installs the peers, and collects the figures of `measure.py` from one process at a time."""

import json
import math
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from kernels import SUITE
from tables import line, seconds, times

HERE = Path(__file__).parent
ENVIRONMENTS = {
    "peers": ["jax", "numba"],
    "catalyst": ["pennylane-catalyst", "optax"],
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
HOMES = PEERS | SIMULATORS | {"numba_prange": "peers"}
TIME_LIMIT = 120
PARALLEL_TIME_LIMIT = 90
"""For `parallel=True` on a kernel. Numba's serial entry stands if this one gives no result."""


def interpreter(environment):
    if environment is None:
        return sys.executable
    if environment == "catalyst" and "CATALYST_PYTHON" in os.environ:
        return os.environ["CATALYST_PYTHON"]
    folder = HERE.parent / ".bench" / environment
    python = folder / "bin" / "python"
    ready, packages = folder / ".ready", ", ".join(ENVIRONMENTS[environment])
    if not ready.exists() or ready.read_text() != packages:
        print(f"installing {packages}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = ["install", "--quiet", "--disable-pip-version-check", *ENVIRONMENTS[environment]]
        subprocess.run([python, "-m", "pip", *install], check=True)
        ready.write_text(packages)
    return python


def versions(environment):
    names = ENVIRONMENTS.get(environment, ["qiln", "llvmlite", "numpy"])
    code = f"from importlib.metadata import version; print(*map(version, {names}))"
    numbers = subprocess.check_output([interpreter(environment), "-c", code], text=True).split()
    return ", ".join(map(" ".join, zip(names, numbers, strict=True)))


def is_optional(name, task):
    return name == "numba_parallel" and task.startswith(("kernel", "program"))


class Race:
    def __init__(self, peers, only=None):
        self.only, self.figures, self.problems, self.withdrawn = only, {}, [], {}
        self.kernels = list(filter(self.includes, SUITE))
        self.chosen = [*peers, *["numba_prange"] * ("numba_parallel" in peers)]
        self.peers = [name for name in peers if name in PEERS]
        # No entrant may reuse compiled programs, and every one may keep its Python bytecode.
        self.environ = os.environ | {"QILN_CACHE": "0", "PYTHONDONTWRITEBYTECODE": ""}

    def includes(self, program):
        return self.only is None or program in self.only

    @cached_property
    def peaks(self):
        self.figures["peaks", "numpy"] = self.measure("numpy", "peaks")
        return self.figures["peaks", "numpy"]

    def measure(self, name, task, **environ):
        command = [interpreter(HOMES.get(name)), HERE / "measure.py", name, *task.split()]
        limit = PARALLEL_TIME_LIMIT if is_optional(name, task) else TIME_LIMIT
        try:
            done = subprocess.run(
                command, env=self.environ | environ, capture_output=True, text=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            print(f"{name} did not finish {task} in {limit} s", file=sys.stderr)
            self.withdrawn[task, name] = f"did not finish in {limit} s"
            return {}
        if not done.returncode:
            return json.loads(done.stdout.splitlines()[-1])
        self.note_failure(name, task, done.stderr)
        return {}

    def note_failure(self, name, task, errors):
        self.withdrawn[task, name] = "failed"
        if not is_optional(name, task):
            self.problems.append(f"{name} failed on {task}: {errors.strip().splitlines()[-1:]}")

    def run(self, task, rounds=1, peers=None, ours="qiln"):
        """Entrants take turns, and each keeps its best figures. `ours` is the one for qiln."""
        print(f"timing {task}", file=sys.stderr)
        peers = (
            self.peers
            if peers is None
            else [name for name in peers if name in (*self.chosen, "qiln_complex64")]
        )
        for _ in range(rounds):
            for name in ("qiln", *peers):
                figures = self.figures.setdefault((task, name), {})
                for key, value in self.measure(ours if name == "qiln" else name, task).items():
                    figures[key] = value if key == "result" else min(value, figures.get(key, value))
        for name in peers:
            self.compare(task, name, 1e-4 if name in ("qsim", "qiln_complex64") else 1e-9)

    def take_turns(self, task, peers, gap):
        """All entrants compile at once, untimed. Each then runs while the others wait."""
        print(f"timing {task}", file=sys.stderr)
        peers, processes = [name for name in peers if name in self.chosen], {}
        with ExitStack() as stack:
            for name in ("qiln", *peers):
                command = [interpreter(HOMES.get(name)), HERE / "turns.py", name, *task.split()]
                errors = stack.enter_context(tempfile.TemporaryFile("w+"))
                streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                process = subprocess.Popen(command, env=self.environ, text=True, **streams)
                processes[name] = stack.enter_context(process), errors
            for process, _ in processes.values():
                process.stdout.readline()  # It is ready, or has ended.
            for name, (process, errors) in processes.items():
                output, _ = process.communicate()
                self.figures[task, name] = {} if process.returncode else json.loads(output)
                if process.returncode:
                    errors.seek(0)
                    self.note_failure(name, task, errors.read() or f"status {process.returncode}")
        for name in peers:
            self.compare(task, name, gap)

    def compare(self, task, name, gap):
        found = self.figures[task, "qiln"].get("result", math.nan)
        theirs = self.figures[task, name].get("result")
        if theirs is None or math.isclose(found, theirs, rel_tol=gap, abs_tol=gap):
            return
        if is_optional(name, task):
            # It races on overlapping slices. Numba's serial entry stands.
            self.figures[task, name], self.withdrawn[task, name] = {}, "gave another result"
        else:
            self.problems.append(f"on {task}, qiln gives {found} and {name} gives {theirs}")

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
        line(label, seconds(self.figures[task, "qiln"].get(key, math.nan)), *cells)

    def save(self, path):
        tasks = {}
        for (task, name), figures in self.figures.items():
            reason = self.withdrawn.get((task, name))
            tasks.setdefault(task, {})[name] = figures | ({"withdrawn": reason} if reason else {})
        path.write_text(json.dumps(tasks, indent=1) + "\n")
