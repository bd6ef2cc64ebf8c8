"""Values that cross a region's boundary although their sizes differ between iterations or branches.

Each such size is passed as an integer of its own, just before its array.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from qiln.ir import INDEX, ZERO, Builder, Operand, Size, Type, Var, size_of
from qiln.ops.array.constructors import empty, size
from qiln.ops.array.indexing import cast


class Carries:
    """The types of some values, and which of their sizes vary."""

    def __init__(self, values: Iterable[Operand], varying: Collection[Var] = ()) -> None:
        """A size varies if it mentions one of `varying`."""
        self.types: list[tuple[Type, list[bool]]] = [
            (value.type, [not size.leaves.isdisjoint(varying) for size in value.shape])
            for value in values
        ]

    def __add__(self, other: Carries) -> Carries:
        both = Carries(())
        both.types = self.types + other.types
        return both

    def variables(self) -> list[Var]:
        """New parameters or results."""
        found = []
        for (dtype, shape), varies in self.types:
            sizes = {k: Var(INDEX, "size") for k, flag in enumerate(varies) if flag}
            spelled = tuple(Size.of(sizes.get(k, fixed)) for k, fixed in enumerate(shape))
            found += [*sizes.values(), Var(Type(dtype, spelled))]
        return found

    def pack(self, builder: Builder, values: Sequence[Operand | None]) -> list[Operand]:
        """What to pass or yield for `variables`. None gives a value that nothing will read."""
        found: list[Operand] = []
        for ((dtype, shape), varies), value in zip(self.types, values, strict=True):
            actual = value.shape if value else (ZERO,) * len(shape)
            sizes = {k: size(builder, actual[k]) for k, flag in enumerate(varies) if flag}
            spelled = tuple(size_of(sizes[k]) if k in sizes else s for k, s in enumerate(shape))
            packed = cast(builder, value, spelled) if value else empty(builder, dtype, spelled)
            found += [*sizes.values(), packed]
        return found

    def unpack(self, packed: Sequence[Operand]) -> list[Operand]:
        """The values without their sizes."""
        # Each value comes after one integer for each of its varying sizes.
        rest, found = list(packed), []
        for _, varies in self.types:
            found.append(rest[sum(varies)])
            del rest[: sum(varies) + 1]
        return found
