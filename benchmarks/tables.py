"""Figures as Markdown tables."""

import math


def seconds(value):
    if math.isnan(value):
        return ""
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


def line(*cells):
    print("|", " | ".join(cells), "|")


def report(race, targets):
    """Each target has a label, the measured ratio, and its least or its greatest value."""
    table("target", "needs", "measured")
    for label, value, least, most in targets:
        if not math.isnan(value):
            print(f"| {label} | {f'≥ {least}' if least else f'≤ {most}'}x | {times(value)} |")
            if not (least or 0) <= value <= (most or math.inf):
                race.problems.append(f"missed: {label}")
