"""LLVM IR as text, which is many times quicker to build than an object graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod

Typed = tuple[str, str]
"""An LLVM type and a value of it."""
_MAX_PARTS = 8


class Module:
    """Definitions, and declarations of whatever they call."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}

    def parts(self, size: int) -> list[Module]:
        """Split the definitions into modules of about this many characters, or more."""
        total = sum(map(len, self.definitions.values()))
        parts = [Module() for _ in range(min(total // size + 1, len(self.definitions), _MAX_PARTS))]
        # The longest definition goes first, each time into the part that is shortest so far.
        for name, text in sorted(self.definitions.items(), key=lambda pair: -len(pair[1])):
            part = min(parts, key=lambda part: sum(map(len, part.definitions.values())))
            part.definitions[name], part.declarations = text, self.declarations
        return parts

    def __str__(self) -> str:
        outside = (text for name, text in self.declarations.items() if name not in self.definitions)
        return "\n".join([*outside, *self.definitions.values(), ""])


class Code:
    """The body of one function. Instructions are appended to its last block."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.block = "entry"
        self.lines: list[str] = []
        self._stack: list[str] = []
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, instruction: str) -> str:
        name = self.name()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def start(self, label: str) -> None:
        self.block = label
        self.lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def fork(self, condition: str, if_true: str, if_false: str) -> None:
        self.do(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def phi(self, type: str, incoming: Iterable[tuple[str, str]]) -> str:
        return self.let(_phi(type, incoming))

    def reserve(self, size: int, name: str = "", align: int = 16) -> str:
        """Bytes on the stack, for as long as the function runs."""
        name = name or self.name()
        self._stack.append(f"  {name} = alloca [{size} x i8], align {align}")
        return name

    def offset(self, pointer: str, size: str | int) -> str:
        if size in (0, "0"):
            return pointer
        return self.let(f"getelementptr i8, ptr {pointer}, i64 {size}")

    def load(self, type: str, pointer: str) -> str:
        return self.let(f"load {type}, ptr {pointer}")

    def store(self, value: Typed | str | int, pointer: str) -> None:
        self.do(f"store {' '.join(_typed(value))}, ptr {pointer}")

    def symbol(self, name: str) -> str:
        """The address of data that is linked in from outside."""
        self.module.declarations[name] = f"@{name} = external global i8"
        return f"@{name}"

    def function(self, result: str, name: str, types: Sequence[str], attributes: str = "") -> str:
        declaration = f"declare {result} @{name}({', '.join(types)}) nounwind {attributes}"
        self.module.declarations[name] = declaration
        return f"@{name}"

    def call(
        self, result: str, name: str, *arguments: Typed | str | int, pure: bool = False
    ) -> str:
        """An argument without a type is a pointer if it is a string, and else an i64 constant."""
        typed = [_typed(argument) for argument in arguments]
        attributes = "willreturn memory(none)" if pure else ""
        callee = self.function(result, name, [type for type, _ in typed], attributes)
        text = f"call {result} {callee}({', '.join(map(' '.join, typed))})"
        if result != "void":
            return self.let(text)
        self.do(text)
        return ""

    @contextmanager
    def when(self, condition: str, rejoin: bool = True, hint: str = "") -> Iterator[list[str]]:
        """Code that runs if the condition holds.

        Afterwards, the list has the two blocks that meet: the one that skips it, and its own last.
        """
        inside, after, blocks = self.label(), self.label(), [self.block]
        self.do(f"br i1 {condition}, label %{inside}, label %{after}{hint}")
        self.start(inside)
        yield blocks
        blocks.append(self.block)
        if rejoin:
            self.jump(after)
        self.start(after)

    rarely = partialmethod(when, hint=', !prof !{!"branch_weights", i32 1, i32 2000}')
    """`when`, for code that is laid out as a cold path."""

    def loop(
        self,
        initial: Sequence[Typed],
        test: Callable[[list[str]], str],
        body: Callable[[list[str]], list[str]],
    ) -> list[str]:
        """`while test(carries): carries = body(carries)`, with the test at the bottom."""
        inside, after = self.label(), self.label()
        first = [value for _, value in initial]
        self.fork(test(first), inside, after)
        before = self.block
        self.start(inside)
        place, carries = len(self.lines), [self.name() for _ in initial]
        last = body(carries)
        self.fork(test(last), inside, after)
        # The phis need the values from the end of the body, so they are inserted afterwards.
        phis = [
            _phi(type, [(a, before), (b, self.block)])
            for (type, a), b in zip(initial, last, strict=True)
        ]
        self.lines[place:place] = [f"  {c} = {phi}" for c, phi in zip(carries, phis, strict=True)]
        self.start(after)
        return [self.let(phi) for phi in phis]

    def text(self) -> str:
        return "\n".join(["entry:", *self._stack, *self.lines])

    def define(self, result: str, name: str, params: str) -> None:
        heading = f"define {result} @{name}({params}) nounwind"
        self.module.definitions[name] = f"{heading} {{\n{self.text()}\n}}"


def _typed(value: Typed | str | int) -> Typed:
    if isinstance(value, tuple):
        return value
    return ("ptr", value) if isinstance(value, str) else ("i64", str(int(value)))


def _phi(type: str, incoming: Iterable[tuple[str, str]]) -> str:
    return f"phi {type} " + ", ".join(f"[{value}, %{block}]" for value, block in incoming)
