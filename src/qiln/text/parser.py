"""`parse`, the inverse of printing. Every program that it returns has passed the verifier."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Any

from qiln import ir, ops
from qiln.ir import INDEX, Node, Op, Operand, Region, Size, Type, Var, tree
from qiln.text.lines import MAX_DEPTH, Line, ParseError
from qiln.text.literals import DTYPES, Literals, array, constant, quoted

MAX_CHARACTERS = 1 << 26
_VERSIONS = ("1", str(ir.FORMAT_VERSION))
"""Format 2 added objects, `load`, `store` and some attributes of `host`, whose defaults mean what
format 1 meant. It reserves no new word, so text in format 1 is read as it is.
"""
_TYPES = DTYPES | {"object": ir.OBJECT}
_FORMS = (*ir.FORMS, "object")
# These limits keep a short text from taking a long time to read.
_MAX_RANK, _MAX_TERMS, _MAX_FACTORS, _MAX_FLIPS = 64, 1000, 64, 6


def parse(text: str) -> ir.Program:
    """The program whose text this is. A fault is a `ParseError` with its line and column."""
    if not isinstance(text, str):
        raise TypeError(f"parse takes the text of a program, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ParseError(f"the text has more than {MAX_CHARACTERS} characters")
    ir.load_everything()
    return _Parser(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))).program()


class _Parser:
    def __init__(self, texts: Sequence[str]) -> None:
        self.literals, self.sources = Literals(), dict[int, tuple[str, str]]()
        self.values: dict[str, Var] = {}
        self.places: dict[Any, Line] = {}
        self.end, self.flips, lines = Line("", len(texts)), 0, []
        # `source` and `declare` lines follow their uses, so they are all read first.
        for number, text in enumerate(texts, 1):
            line = Line(text, number) if text.strip() else self.end
            if line.accept("source"):
                line.expect("@")
                number = line.integer()
                self.sources[number] = quoted(line), quoted(line)
            elif line.accept("declare"):
                self.literals.declare(line)
            elif line.token:
                lines.append(line)
                continue
            line.finish()
        self.lines = lines[::-1]  # The next line is the last, which is cheap to pop.

    def next_line(self) -> Line:
        return self.lines.pop() if self.lines else self.end.fail("the text ends too soon")

    # Values and sizes

    def use(self, line: Line) -> Var:
        if line.kind == "value" and line.token not in self.values:
            line.fail(f"{line.token} is not defined here")
        return self.values[line.of_kind("value", "a value")]

    def operand(self, line: Line) -> Operand:
        if line.kind == "number" or line.token in ("-", "True", "False"):
            line.fail("a constant has a dtype, as in f64(1.5) or i64(2)")
        return constant(line) if line.token in DTYPES else self.use(line)

    def factor(self, line: Line) -> Size:
        start = line.start
        if line.kind == "number":
            return Size.of(line.integer())
        if line.accept("$"):
            number = line.integer()
            return (
                Size.of(ir.axis(number)) if number < _MAX_RANK else line.fail("no such axis", start)
            )
        if line.token in ("max", "floordiv"):
            is_clamp = line.take() == "max"
            line.expect("(")
            parts = line.until(")", partial(self.size, line))
            if len(parts) != 2 or (is_clamp and parts[1] != 0):
                line.fail("a size has max(size, 0) and floordiv(size, size)", start)
            # With a negative leading term, `max(p, 0)` becomes `p + max(-p, 0)`. Nesting those
            # doubles the size each time.
            self.flips += is_clamp and bool(parts[0].terms) and parts[0].terms[0][1] < 0
            if self.flips > _MAX_FLIPS:
                line.fail("this size is too complicated", start)
            return parts[0].clamped() if is_clamp else parts[0] // parts[1]
        if line.kind != "value":
            line.unexpected("a size")
        if (var := self.use(line)).type != INDEX:
            line.fail("only an i64 scalar can be in a size", start)
        return Size.of(var)

    def size(self, line: Line) -> Size:
        start, total, sign = line.start, Size.of(0), -1 if line.accept("-") else 1
        while True:
            term, count = self.factor(line) * sign, 1
            while count < _MAX_FACTORS and len(term.terms) < _MAX_TERMS and line.accept("*"):
                term, count = term * self.factor(line), count + 1
            total += term
            if line.token == "*" or len(total.terms) > _MAX_TERMS:
                line.fail("this size is too complicated", start)
            if line.token not in ("+", "-"):
                return total
            sign = 1 if line.take() == "+" else -1

    def sizes(self, line: Line) -> tuple[Size, ...]:
        self.flips = 0
        return tuple(line.until("]", partial(self.size, line))) if line.accept("[") else ()

    def bind(self, line: Line, name: str, start: int, type: Type) -> Var:
        if name in self.values:
            line.fail(f"{name} is defined twice", start)
        # Keep only the stem. The printer adds the numbers again.
        self.values[name] = Var(type, name[1:].partition(".")[0].lstrip("0123456789"))
        return self.values[name]

    def definition(self, line: Line) -> Var:
        start, name = line.start, line.of_kind("value", "a value")
        line.expect(":")
        if line.token not in _TYPES:
            line.unexpected(f"one of the dtypes {', '.join(_TYPES)}")
        dtype, shape = _TYPES[line.take()], self.sizes(line)
        lengths = (size.constant or 0 for size in shape)
        if len(shape) > _MAX_RANK or not all(0 <= length <= ir.INT64_MAX for length in lengths):
            line.fail("no array has this shape", start)
        return self.bind(line, name, start, Type(dtype, shape))

    def parameters(self, line: Line) -> list[Var]:
        params = line.until(")", partial(self.definition, line)) if line.accept("(") else []
        line.expect("{")
        line.finish()
        return params

    # Nodes

    def op(self, line: Line, results: Sequence[Var]) -> Op:
        start, name = line.start, line.of_kind("word", "the name of an op")
        if name not in ops.table():
            near = ", ".join(get_close_matches(name[:99], ops.table()))
            line.fail(f"there is no op {name!r}{near and f'. Near matches: {near}'}", start)
        args, attributes = self.literals.arguments(line, ">") if line.accept("<") else ([], {})
        try:
            if args:
                raise TypeError("every attribute has a name")
            if name == "constant" and len(results) == 1 and "data" in attributes:
                # The text has nested lists. Their dtype, and the shape if they are empty, are the
                # result's.
                data = array(attributes["data"], results[0].dtype)
                shape = [size.constant or 0 for size in results[0].shape]
                attributes["data"] = data if data.size else data.reshape(shape)
                attributes["data"].flags.writeable = False
            return ops.make_op(name, attributes)
        except (TypeError, ValueError) as error:
            line.fail(f"{name}: {error}", start)

    def location(self, line: Line) -> ir.Location:
        if not line.accept("@"):
            return ir.NOWHERE
        start, source = line.start, line.integer()
        if source not in self.sources:
            line.fail(f"source @{source} is not declared", start)
        line.expect(":")
        start, number = line.start, line.integer()
        if number >= 1 << 31:
            line.fail("no file has this line", start)
        return ir.Location(self.sources[source][0], number, self.sources[source][1])

    def node(self, line: Line, depth: int) -> Node:
        results = line.several(partial(self.definition, line)) if line.kind == "value" else []
        if results:
            line.expect("=")
        op = self.op(line, results)
        operands = [self.operand(line)] if op.indexed else []
        sizes = self.sizes(line)
        if line.accept(",") if op.indexed else line.token not in ("", "@"):
            operands += line.several(partial(self.operand, line))
        location, regions = self.location(line), []
        line.finish()
        while self.lines and self.lines[-1].token in ("(", "{"):
            opening = self.next_line()
            if depth >= MAX_DEPTH:
                opening.fail(f"regions nest more than {MAX_DEPTH} deep")
            count = len(self.values)
            regions.append(self.region(self.parameters(opening), depth + 1))
            # The values that the region defined go out of scope.
            while len(self.values) > count:
                self.values.popitem()
        node = Node(op, operands, results, sizes, regions, location)
        self.places[node] = line
        return node

    def region(self, params: Sequence[Var], depth: int) -> Region:
        nodes = []
        while not (line := self.next_line()).accept("yield"):
            if line.token == "}":
                line.unexpected("'yield'")
            nodes.append(self.node(line, depth))
        results = line.several(partial(self.operand, line)) if line.token else []
        line.finish()
        closing = self.next_line()
        closing.expect("}")
        closing.finish()
        return Region(params, nodes, results)

    # The program and its interface

    def pytree(self, line: Line, operands: Sequence[Operand], forms: dict[int, str]) -> Any:
        def leaf(line: Line, form: str | None) -> tree.Leaf:
            start, position = line.start, len(operands)
            if line.accept("#"):
                position = line.integer()
            else:
                with suppress(ValueError):
                    position = operands.index(self.operand(line))
            if position >= len(operands):
                line.fail("this is no parameter or result of the program", start)
            forms[position] = form or ir.plain_form(operands[position])
            return tree.Leaf(position, forms[position])

        return self.literals.value(line, leaf)

    def parameter(self, line: Line, body: Region) -> int:
        start, var = line.start, self.use(line)
        return body.params.index(var) if var in body.params else line.fail("no parameter", start)

    def program(self) -> ir.Program:
        line = self.next_line()
        if line.token in ("module", "func"):
            line.fail("this is MLIR, which qiln writes but does not read. Use the .qiln text")
        line.expect("qiln")
        if line.token.isdecimal() and line.token not in _VERSIONS:
            line.fail(
                f"this qiln reads formats 1 to {ir.FORMAT_VERSION}. Upgrade it to read this text"
            )
        line.integer()
        line.finish()
        head = self.next_line()
        head.expect("program")
        name, sizes = quoted(head), []
        if head.accept("["):

            def size() -> Var:
                start = head.start
                return self.bind(head, head.of_kind("value", "a size"), start, INDEX)

            sizes = head.until("]", size)
        body = self.region(self.parameters(head), 0)
        program = ir.Program(name, tuple(sizes), body, **self.interface(body))
        try:
            ir.verify(program)
        except ir.VerifyError as error:
            line = self.places.get(error.node, head)
            line.fail(error.rule, line.indent)
        return program

    def interface(self, body: Region) -> dict[str, Any]:
        """Read the lines after the body, and return them as fields of `Program`."""
        found: dict[str, Any] = {}
        forms, writes, layouts = dict[int, str](), dict[int, Any](), dict[int, str]()
        kinds = {"arguments": tuple, "keywords": dict, "returns": object, "forms": tuple}
        while self.lines:
            line = self.next_line()
            if line.accept("writes"):
                position = self.parameter(line, body)
                line.expect("=")
                writes[position] = line, self.operand(line)
            elif line.accept("layout"):
                position = self.parameter(line, body)
                if line.token not in ("rows", "strided"):
                    line.unexpected("'rows' or 'strided'")
                layouts[position] = line.take()
            elif line.token in kinds and line.token not in found:
                key, start = line.take(), line.start
                own = (body.results, forms) if key == "returns" else (body.params, {})
                found[key] = self.pytree(line, *own)
                if not isinstance(found[key], kinds[key]):
                    line.fail(f"expected a {kinds[key].__name__}", start)
                if key == "forms" and not all(form in _FORMS for form in found[key]):
                    line.fail(f"a form is one of {_FORMS}", start)
            else:
                line.unexpected("'writes', 'layout', or one line each of " + ", ".join(kinds))
            line.finish()
        if missing := {"arguments", "returns"}.difference(found):
            self.end.fail(f"the line {min(missing)!r} is missing")
        count = len(body.results) - len(writes)
        for k, (line, final) in enumerate(writes.values()):
            if count < 0 or body.results[count + k] != final:
                line.fail(
                    "the last values that the program yields must be those written", line.indent
                )
        spelled = (forms.get(k, ir.plain_form(body.results[k])) for k in range(count))
        return {
            "written": tuple(writes),
            "arguments": (found["arguments"], found.get("keywords", {})),
            "returns": found["returns"],
            "strided": tuple(layouts),
            "rows": tuple(k for k, layout in layouts.items() if layout == "rows"),
            "forms": found.get("forms", tuple(spelled)),
        }
