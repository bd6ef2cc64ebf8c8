"""Bounds the work of a whole program by the sizes of its arguments.

Releasing the GIL and taking it back is a tenth of a call with tiny arrays, and in so short a time
no other thread could do anything with it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from qiln import ops
from qiln.ir import Atom, Compound, Program, Region, Size

_MOST_WORK = 50_000
_SIZES = (128, 8)
_OPEN_ENDED = (ops.Recursion, ops.Sort, ops.UfuncLoop, ops.Draw, ops.Routine, ops.Store, ops.Host)


class _Unbounded(Exception):
    """The work depends on more than the sizes of the arguments, or is too much."""


class _Bounds(dict[Atom, int]):
    """For each integer value, the most that its magnitude can be."""

    def __missing__(self, atom: Atom) -> int:
        if not isinstance(atom, Compound):
            raise _Unbounded
        return self.of(atom.parts[0])  # Neither clamping nor dividing makes it larger.

    def of(self, size: Size) -> int:
        return sum(abs(c) * math.prod(self[atom] for atom in atoms) for atoms, c in size.terms)

    def count(self, sizes: Iterable[Size]) -> int:
        return math.prod(map(self.of, sizes))

    def work(self, region: Region) -> int:
        """How many ops it runs at the most."""
        total = 0
        for node in region.nodes:
            op, count = node.op, 1
            if isinstance(op, _OPEN_ENDED) or (isinstance(op, ops.Loop) and not node.sizes):
                raise _Unbounded
            if isinstance(op, ops.Loop):
                count = self[node.body.params[0]] = self.count(node.sizes)
            elif isinstance(op, ops.Kernel):
                count = self.count(op.domain(node))
            elif isinstance(op, ops.Clone | ops.MatMul | ops.MatVecPair):
                count = math.prod(self.count(each.shape) for each in node.operands)
            total += count * (1 + sum(map(self.work, node.regions)))
            if total > _MOST_WORK:
                raise _Unbounded
        return total


def brief_size(program: Program) -> int:
    """A call is sure to be brief if every axis of its arguments is shorter than this. May be 0."""
    for size in _SIZES:
        try:
            _Bounds(dict.fromkeys(program.sizes, size)).work(program.body)
        except _Unbounded:
            continue
        return size + 1
    return 0
