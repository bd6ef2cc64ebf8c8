"""Refuses a program that handles Python objects, since no export can hold one."""

from __future__ import annotations

from qiln import ops
from qiln.ir import CompileError, Node, Program, is_object
from qiln.optimize.core import eliminate_dead_code


def _users(program: Program) -> list[Node]:
    nodes = program.body.walk()
    return [node for node in nodes if any(map(is_object, (*node.operands, *node.results)))]


def without_objects(program: Program) -> Program:
    """The program without its unused objects, or a `CompileError` that names a call into Python."""
    takes_objects = any(map(is_object, program.body.params))
    if not takes_objects and not _users(program):
        return program
    program = eliminate_dead_code(program)
    users = _users(program)
    if not takes_objects and not users:
        return program
    advice = "Compute it outside the exported function"
    for node in (*users, *program.body.walk()):
        if isinstance(node.op, ops.Host):
            message = f"cannot export {node.op.label}, which runs in Python. {advice}"
            raise CompileError(message, node.location)
    message = f"cannot export {program.name}, which handles a Python object. {advice}"
    raise CompileError(message, users[0].location if users else None)
