"""Programs that are built node by node, and the two ways to run them."""

import numpy as np
import pytest
from oracle import every_stage

import qiln
from qiln.ir import INDEX, OBJECT, Builder, Location, Program, Type, Var, tree, verify
from qiln.ir.call_guards import Action, Input, Step
from qiln.ir.printer import plain_form
from qiln.native.cpu.executable import Executable, Table
from qiln.native.cpu.loader import runtime
from qiln.optimize.pipeline import Stage, optimize, stages

ANY = Type(OBJECT)
HERE = Location("model.py", 7, "step")


def build(body, *types):
    """The program of `body(builder, *params)`, which gives a list of results."""
    builder, params = Builder(), [Var(type, f"p{k}") for k, type in enumerate(types)]
    builder.location = HERE
    region = builder.block.region(params, body(builder, *params))
    arguments, returns = (
        tuple(tree.Leaf(k, plain_form(value)) for k, value in enumerate(values))
        for values in (params, region.results)
    )
    forms = tuple(leaf.form for leaf in returns)
    program = Program("f", (), region, arguments=(arguments, {}), returns=returns, forms=forms)
    verify(program)
    return program


def _unmatched(*args):
    raise LookupError("the arguments do not pass the guards")


def _entry(program):
    verify(program)
    steps = []
    for k, param in enumerate(program.body.params):
        kind = np.ndarray if param.shape else param.dtype.type
        kind = {ANY: object, INDEX: int}.get(param.type, kind)
        steps += [Step(Action.ARGUMENT, 0, k), Step(Action.PASS, 2 * k, Input(kind, param.dtype))]
    signature = len(program.body.params), ()
    table = Table(Executable(program), steps, signature, tuple, (), _unmatched)
    return runtime().entry_point([_unmatched, (table.address, table)])


def natively(program):
    return _entry(optimize(program))


def unoptimised(program):
    """Natively, after only those passes that the back end needs."""
    *_, last = stages(Stage(program), (), finishes=True)
    return _entry(last.program)


def evaluated(program):
    return lambda *args: qiln.evaluate(program, *args)


def evaluated_after_passes(program):
    """Each stage is verified, and read back from its text."""
    *_, last = every_stage(program)
    return evaluated(last)


every_way = pytest.mark.parametrize(
    "run", [natively, unoptimised, evaluated, evaluated_after_passes], ids=lambda way: way.__name__
)
