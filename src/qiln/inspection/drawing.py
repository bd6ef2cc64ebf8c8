"""`draw`, `draw_mpl` and `specs`. Each shows the circuits that a call runs, after their passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from qiln.inspection.columns import OFF, ON, Layout, Symbol, arranged
from qiln.inspection.watching import Watched, watching

Function = Callable[..., Any]
_MAX_PLOTTED = 2000


@dataclass(frozen=True)
class Specs:
    """Over several circuits the counts add up, and the other figures are the largest."""

    gate_counts: dict[str, int]
    gate_sizes: dict[int, int]
    num_gates: int
    depth: int
    num_wires: int
    shots: int | None
    num_circuits: int


def _depth(circuit: Watched) -> int:
    depths = [0] * len(circuit.labels)
    for operation in circuit.operations:
        # As in PennyLane, one with no wires, such as a global phase, takes a layer of them all.
        wires = operation.every_wire or range(len(depths))
        depth = 1 + max((depths[wire] for wire in wires), default=0)
        for wire in wires:
            depths[wire] = depth
    return max(depths)


def specs_of(circuits: Sequence[Watched]) -> Specs:
    every = [operation for circuit in circuits for operation in circuit.operations]
    return Specs(
        dict(Counter(operation.name for operation in every)),
        dict(Counter(len(operation.every_wire) for operation in every)),
        len(every),
        max(map(_depth, circuits)),
        max(len(circuit.labels) for circuit in circuits),
        max(circuit.shots or 0 for circuit in circuits) or None,
        len(circuits),
    )


def specs(function: Function, /) -> Callable[..., Specs]:
    """`specs(f)(*args)` counts the gates that the call applies."""
    watched = watching(function)
    return lambda *args, **kwargs: specs_of(watched(*args, **kwargs))


def _cells(column: Sequence[Symbol], rows: int, fill: str) -> list[str]:
    """A column's text on each row, padded to one width."""
    cells = [""] * rows
    for symbol in column:
        low, high = min(symbol), max(symbol)
        for row in range(low, high + 1):
            corner = "╭" if row == low else "╰" if row == high else "├" if row in symbol else "│"
            cells[row] = (corner if low < high else fill) + symbol.get(row, "")
    width = max(map(len, cells))
    return [fill + cell.ljust(width, fill) for cell in cells]


def _text(layout: Layout, max_length: int) -> str:
    rows, width = len(layout.labels), max(map(len, layout.labels))
    margin = [f"{label:>{width}}: " for label in layout.labels]
    finals = [_cells(column, rows, " ") for column in layout.finals]
    ending = ["─┤" + "".join(cells[row] for cells in finals) for row in range(rows)]
    blocks, lines = [], margin
    for cells in [*(_cells(column, rows, "─") for column in layout.columns), ending]:
        # A column that does not fit starts a new block, with dots on both sides of the break.
        if lines is not margin and len(lines[0]) + len(cells[0]) + 4 > max_length:
            blocks.append([line + " ···" for line in lines])
            lines = [start + "··· " for start in margin]
        lines = [line + cell for line, cell in zip(lines, cells, strict=True)]
    return "\n\n".join("\n".join(map(str.rstrip, block)) for block in [*blocks, lines])


def draw(
    function: Function,
    /,
    *,
    show_all_wires: bool = False,
    decimals: int | None = 2,
    max_length: int = 100,
) -> Callable[..., str]:
    """`draw(f)(*args)` is the call's circuit as text. With `decimals=None` it has no angles."""
    watched = watching(function)

    def text(*args: Any, **kwargs: Any) -> str:
        layouts = (arranged(each, decimals, show_all_wires) for each in watched(*args, **kwargs))
        return "\n\n".join(_text(layout, max_length) for layout in layouts)

    return text


def _plot(axes: Any, layout: Layout, top: int) -> float:
    """Draw one circuit, from the row `top` down. Gives its width, in units of a row's height."""
    left, plain = 0.3, {"va": "center", "parse_math": False}
    for number, column in enumerate([*layout.columns, *layout.finals]):
        width = 0.55 + 0.15 * max(len(label) for symbol in column for label in symbol.values())
        x, is_final = left + width / 2, number >= len(layout.columns)
        for symbol in column:
            axes.plot([x, x], [top + min(symbol), top + max(symbol)], color="black", zorder=1)
            for row, label in symbol.items():
                if label in (ON, OFF):
                    axes.plot(x, top + row, "ok", ms=9, mfc="black" if label == ON else "white")
                else:
                    colour = "#e4e4e4" if is_final else "white"
                    box = {"boxstyle": "round,pad=0.4", "facecolor": colour}
                    shown = label.replace("𝓗", "H").replace("┤↗│  │", "↗ |").strip("┤├")  # noqa: RUF001
                    axes.text(x, top + row, shown, ha="center", bbox=box, **plain)
        left += width
    end = max(left, 1)
    for row, label in enumerate(layout.labels):
        axes.plot([0, end], [top + row] * 2, color="black", linewidth=1, zorder=0)
        axes.text(-0.15, top + row, label, ha="right", **plain)
    return end


def draw_mpl(
    function: Function, /, *, show_all_wires: bool = False, decimals: int | None = None
) -> Callable[..., tuple[Any, Any]]:
    """`draw_mpl(f)(*args)` gives a Matplotlib figure and its axes."""
    watched = watching(function)

    def figure(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("draw_mpl needs Matplotlib: pip install 'qiln[plots]'") from error
        circuits = watched(*args, **kwargs)
        if (count := sum(len(each.operations) for each in circuits)) > _MAX_PLOTTED:
            raise ValueError(f"draw_mpl shows at most {_MAX_PLOTTED} gates, not {count}. Use draw")
        (made, axes), top, width = pyplot.subplots(), 0, 0.0
        for circuit in circuits:
            layout = arranged(circuit, decimals, show_all_wires)
            width, top = max(width, _plot(axes, layout, top)), top + len(layout.labels) + 1
        axes.set(xlim=(-1, width + 0.3), ylim=(top - 1.3, -0.7), position=(0, 0, 1, 1))
        axes.set_axis_off()
        made.set_size_inches(0.6 * (width + 1.3), 0.6 * (top - 0.6))
        return made, axes

    return figure
