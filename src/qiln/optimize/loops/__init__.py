"""Passes on loops."""

from qiln import ops
from qiln.ir import Program
from qiln.optimize.loops.appends import reserve_appends
from qiln.optimize.loops.elements import iterate_elements
from qiln.optimize.loops.flags import settle_flags
from qiln.optimize.loops.magnitudes import compare_squares
from qiln.optimize.loops.unrolling import unroll_short_loops


def schedule_loops(program: Program) -> Program:
    if not any(isinstance(node.op, ops.Loop) for node in program.body.walk()):
        return program
    from qiln.optimize.loops.schedule import scheduled  # Only loops need its analyses.

    return scheduled(program)
