"""Installs the peers, and collects the figures of `measure.py` from one process at a time."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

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


class Race:
    def __init__(self, peers, kernels):
        self.kernels, self.figures, self.problems, self.withdrawn = kernels, {}, [], {}
        self.chosen = [*peers, *["numba_prange"] * ("numba_parallel" in peers)]
        self.peers = [name for name in peers if name in PEERS]
        # No entrant may reuse compiled programs, and every one may keep its Python bytecode.
        self.environ = os.environ | {"QILN_CACHE": "0", "PYTHONDONTWRITEBYTECODE": ""}

    def measure(self, name, task, **environ):
        command = [interpreter(HOMES.get(name)), HERE / "measure.py", name, *task.split()]
        optional = name == "numba_parallel" and task.startswith("kernel")
        limit = PARALLEL_TIME_LIMIT if optional else TIME_LIMIT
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
        self.withdrawn[task, name] = "failed"
        if not optional:
            self.problems.append(
                f"{name} failed on {task}: {done.stderr.strip().splitlines()[-1:]}"
            )
        return {}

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
        found = self.figures[task, "qiln"].get("result", math.nan)
        for name in peers:
            theirs = self.figures[task, name].get("result")
            gap = 1e-4 if name in ("qsim", "qiln_complex64") else 1e-9
            if theirs is None or math.isclose(found, theirs, rel_tol=gap, abs_tol=gap):
                continue
            if name == "numba_parallel" and task.startswith("kernel"):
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
