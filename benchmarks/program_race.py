"""The races over hand-written loops, over array code, and over the gradients of the kernels."""

import math

import roofline
from kernel_race import ENTRANTS, mean
from programs import ARRAYS, LOOPS
from programs.gradients import GRADIENTS, work_of
from tables import line, report, seconds, table, times


def leads(race, kind, works, peers):
    """Races the programs and prints their table. Gives the lead over each one's fastest peer."""
    works = {name: work for name, work in works.items() if race.includes(name)}
    everyone = [name for names in peers.values() for name in names]
    for name, work in works.items():
        # Long sums of float32 differ in their third digit, and derivatives amplify roundings.
        race.take_turns(f"{kind} {name}", everyone, gap=1e-3 if work.single else 1e-6)
    columns = peers | ({"fastest peer": everyone} if len(peers) > 1 else {})
    ratios = {
        heading: [race.ratio(f"{kind} {name}", "run", names) for name in works]
        for heading, names in columns.items()
    }
    table(kind.replace("_", " "), "qiln runs in", *columns, "share of peak")
    for (name, work), *row in zip(works.items(), *ratios.values(), strict=True):
        run = race.figures[f"{kind} {name}", "qiln"].get("run", math.nan)
        share = "" if math.isnan(run) else roofline.share(work, run, race.peaks)
        line(f"`{name}`", seconds(run), *map(times, row), share)
    line("geometric mean", "", *(times(mean(column)) for column in ratios.values()), "")
    for (task, name), reason in race.withdrawn.items():
        if task in [f"{kind} {each}" for each in works]:
            print(f"On `{task.split()[1]}`, {name} {reason}.")
    return [lead for lead in [*ratios.values()][-1] if not math.isnan(lead)]


def programs(race, label, chosen, peers):
    found = leads(race, "program", {name: p.work(p.size) for name, p in chosen.items()}, peers)
    label += " against each one's fastest peer"
    targets = [
        (f"{label}, geometric mean", mean(found), 2, None),
        (f"{label}, the worst", min(found, default=math.nan), 0.95, None),
    ]
    report(race, targets)


def loops(race):
    programs(race, "loops", LOOPS, {"Numba": ["numba"], "with `prange`": ["numba_prange"]})


def arrays(race):
    programs(race, "array programs", ARRAYS, ENTRANTS)


def kernel_gradients(race):
    works = {name: work_of(name) for name in GRADIENTS}
    found = leads(race, "gradient_of", works, {"JAX": ["jax"]})
    report(race, [("the kernels' gradients against JAX, geometric mean", mean(found), 3, None)])
