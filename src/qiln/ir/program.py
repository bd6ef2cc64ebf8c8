"""A whole function: its body, and how Python's arguments and results map to the body's values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from qiln.ir.errors import Location
from qiln.ir.frozen_classes import frozen
from qiln.ir.nodes import Region
from qiln.ir.printer import Printer, plain_form
from qiln.ir.values import Operand, Var

FORMAT_VERSION = 2


@frozen(eq=False)
class Program:
    """A whole function.

    `sizes` are bound by the shapes of the body's parameters. The body yields the function's results
    and then the final value of each parameter listed in `written`, which the caller's array takes.
    `arguments` and `returns` are pytrees whose `Leaf`s point at parameters and results. Array
    parameters are C-ordered, except for the `strided` ones, of which those in `rows` at least have
    a contiguous last axis.
    """

    name: str
    sizes: tuple[Var, ...]
    body: Region
    written: tuple[int, ...] = ()
    arguments: Any = ((), None)
    returns: Any = None
    strided: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    forms: tuple[str, ...] = ()
    """How Python holds each of the function's results, as in `Leaf`."""
    remarks: tuple[tuple[Location, str], ...] = ()
    """What passes have done to which line, for `explain()`. They are no part of the text."""

    def __str__(self) -> str:
        return "\n".join(_lines(self)) + "\n"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from qiln.ir.highlight import highlighted  # Only a notebook needs it.

        return highlighted(str(self))


def writes(program: Program) -> Iterator[tuple[Var, Operand]]:
    """Each written parameter, with its final value."""
    body = program.body
    finals = body.results[len(body.results) - len(program.written) :]
    return zip((body.params[position] for position in program.written), finals, strict=True)


def _lines(program: Program) -> Iterator[str]:
    import json  # Only printing needs it.

    body, printer = program.body, Printer()
    sizes = f"[{', '.join(map(printer.name, program.sizes))}]" if program.sizes else ""
    yield f"qiln {FORMAT_VERSION}"
    yield f"program {json.dumps(program.name)} {sizes}({printer.definitions(body.params)}) {{"
    yield from printer.region(body, "  ")
    yield "}"
    (positional, keywords), spelled = program.arguments, dict[int, str]()
    yield f"arguments {printer.pytree(positional, body.params, {})}"
    if keywords:
        yield f"keywords {printer.pytree(keywords, body.params, {})}"
    yield f"returns {printer.pytree(program.returns, body.results, spelled)}"
    # The forms get a line only if the parser could not infer them from `returns` and the types.
    pairs = enumerate(zip(program.forms, body.results, strict=False))
    if any(form != spelled.get(k, plain_form(result)) for k, (form, result) in pairs):
        yield f"forms {printer.value(program.forms)}"
    for param, final in writes(program):
        yield f"writes {printer.name(param)} = {printer.name(final)}"
    for position in program.strided:
        layout = "rows" if position in program.rows else "strided"
        yield f"layout {printer.name(body.params[position])} {layout}"
    # These come last, because the printer collects them from all the lines above.
    for declared, name in printer.objects.items():
        fields = declared if declared.key else (declared.kind, declared.module, declared.name)
        yield f"declare {name} {' '.join(map(json.dumps, fields))}"
    for (file, function), number in printer.sources.items():
        yield f"source @{number} {json.dumps(file)} {json.dumps(function)}"
