"""The passes on loop nests without effects. Each is imported when a program has work for it."""

from __future__ import annotations

from qiln.ir import Program
from qiln.optimize.nests.candidates import has_accumulator, has_neighbours, is_nest


def restructure_nests(program: Program) -> Program:
    if not any(map(is_nest, program.body.walk())):
        return program
    from qiln.optimize.nests.restructure import restructure

    return restructure(program)


def fuse_loops(program: Program) -> Program:
    regions = (region for node in program.body.walk() for region in node.regions)
    if not has_neighbours(program.body) and not any(map(has_neighbours, regions)):
        return program
    from qiln.optimize.nests.fusion import fuse

    return fuse(program)


def promote_accumulators(program: Program) -> Program:
    if not any(map(has_accumulator, program.body.walk())):
        return program
    from qiln.optimize.nests.accumulators import promote

    return promote(program)
