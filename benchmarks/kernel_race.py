"""The race over the kernel suite: its table, its targets and its plot."""

import math
import statistics

import roofline
from kernels import SUITE
from tables import line, report, seconds, table, times

ENTRANTS = {"NumPy": ["numpy"], "Numba": ["numba", "numba_parallel"], "JAX": ["jax"]}
"""A peer's figure is the best of its entrants, for compiling and for running separately."""

EVERYONE = [name for names in ENTRANTS.values() for name in names]


def mean(ratios):
    known = [ratio for ratio in ratios if not math.isnan(ratio)]
    return statistics.geometric_mean(known) if known else math.nan


def ratios(race, key, names):
    return [race.ratio(f"kernel {kernel}", key, names) for kernel in race.kernels]


def marks(race, task, names):
    entered = [name for name in names if "run" in race.figures.get((task, name), {})]
    if not entered:
        return ""
    best = min(entered, key=lambda name: race.figures[task, name]["run"])
    return " *" * race.figures[task, best].get("ported", 0) + " ‖" * (best == "numba_parallel")


def kernel_suite(race):
    peaks = race.peaks
    for kernel in race.kernels:
        race.run(f"kernel {kernel}", peers=EVERYONE)
    columns = [(peer, "run", names) for peer, names in ENTRANTS.items()]
    columns += [("fastest peer", "run", EVERYONE)]
    columns += [(f"compiling, {peer}", "compile", ENTRANTS[peer]) for peer in ("Numba", "JAX")]
    headings = [heading for heading, *_ in columns]
    table("kernel", "qiln compiles in", "qiln runs in", *headings, "share of peak")
    for kernel in race.kernels:
        task, work = f"kernel {kernel}", roofline.WORK[kernel](SUITE[kernel].size)
        compiling, run = (race.figures[task, "qiln"].get(k, math.nan) for k in ("compile", "run"))
        cells = [
            times(race.ratio(task, key, names)) + marks(race, task, names) * (heading in ENTRANTS)
            for heading, key, names in columns
        ]
        share = "" if math.isnan(run) else roofline.share(work, run, peaks)
        line(f"`{kernel}`", seconds(compiling), seconds(run), *cells, share)
    means = (times(mean(ratios(race, key, names))) for _, key, names in columns)
    line("geometric mean", "", "", *means, "")
    print(
        "\n\\* A port. ‖ Faster with `parallel=True`. An empty cell has no entry. ≈ The count of "
        f"work is an estimate. † The data fit in the cache of {peaks['cache'] >> 20} MiB, so the "
        f"share may pass 100%. The peaks are {peaks['bandwidth'] / 1e9:.0f} GB/s and "
        f"{peaks['arithmetic'] / 1e9:.0f} GFLOP/s."
    )
    for task, name in race.figures:
        if task.startswith("kernel ") and (reason := race.withdrawn.get((task, name))):
            print(f"On `{task.split()[1]}`, {name} {reason}.")
    leads = [
        ("running against each kernel's fastest peer, geometric mean", 3, "run", EVERYONE),
        ("compiling against the fastest compiling peer, geometric mean", 2, "compile", EVERYONE),
        ("compiling against Numba, geometric mean", 20, "compile", ENTRANTS["Numba"]),
    ]
    targets = [(label, mean(ratios(race, *what)), least, None) for label, least, *what in leads]
    worst = min((r for r in ratios(race, "run", ["numpy"]) if r > 0), default=math.nan)
    targets.insert(1, ("running against NumPy, the worst kernel", worst, 1, None))
    report(race, targets)


def plot(race, path):
    """The same figures give the same bytes. The kernels with the least lead come first."""
    import matplotlib
    from matplotlib.figure import Figure

    leads = dict(zip(race.kernels, ratios(race, "run", EVERYONE), strict=True))
    kernels = sorted((kernel for kernel in leads if leads[kernel] > 0), key=leads.get)
    settings = {"svg.hashsalt": "qiln", "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(settings):
        figure = Figure(figsize=(7, 1.2 + 0.2 * len(kernels)), layout="constrained")
        axes = figure.subplots()
        for (peer, names), marker in zip(ENTRANTS.items(), "os^", strict=True):
            values = [race.ratio(f"kernel {kernel}", "run", names) for kernel in kernels]
            axes.plot(values, kernels, marker, markersize=5, alpha=0.85, label=peer)
        axes.set_xscale("log")
        left, right = axes.get_xlim()
        axes.set(xlim=(min(left, 0.5), max(right, 10)), ylim=(len(kernels) - 0.4, -0.6))
        axes.axvspan(axes.get_xlim()[0], 1, color="#fbe3e0", zorder=0, label="qiln is slower")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.xaxis.set_minor_formatter("")
        axes.set_xlabel("the peer's run time over qiln's")
        axes.grid(color="0.88", linewidth=0.5)
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
