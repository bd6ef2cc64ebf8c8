"""Applies a pass or a transformation to a program, and checks the result on NumPy.

A transformation works on nodes, so each has a wrapper here that makes a program of its output.
Where one needs tangents, they are the parameters whose names start with `d`.
"""

from dataclasses import replace

import numpy as np
from oracle import same

import qiln
from qiln import ops, transforms
from qiln.ir import (
    INT64,
    Builder,
    Cloning,
    Const,
    Evaluation,
    Node,
    Region,
    Size,
    Var,
    VerifyError,
    is_inexact,
    is_object,
    plain_form,
    verify,
)

LENGTHS = (5, 4, 1, 0)
STEP = 1e-6

# A job has no evaluation rule. Its gates run in this circuit instead, on a state that has no
# symmetry for a wrong gate to hide behind.
CIRCUIT = qiln.parse("""
qiln 2
program "circuit" () {
  %a: i64, %b: i64, %c: i64, %rows: i64[%a, 5], %angles: f64[%a], %matrices: c128[%b], \
%lists: i64[%c] = circuit<label='job', simulator=Simulator(dtype='complex128', shifts=0)> \
i64(8), i64(3), i64(0)
    {
      gate<gate='Rot', wires=1> f64(0.1), f64(0.5), f64(0.9), i64(0)
      gate<gate='Rot', wires=1> f64(0.2), f64(0.8), f64(1.3), i64(1)
      gate<gate='Rot', wires=1> f64(0.3), f64(1.1), f64(1.7), i64(2)
      %d: i64, %e: i64, %f: i64, %0: i64[%d, 5], %1: f64[%d], %2: c128[%e], %3: i64[%f] = queue
      yield %d, %e, %f, %0, %1, %2, %3
    }
  %state: c128[8] = evolve<shifts=0> %rows, %angles, %matrices, %lists
  yield %state
}
arguments ()
returns %state
""").body


class WithJobs(Evaluation):
    """Collects the final state of each job."""

    def __init__(self):
        super().__init__()
        self.states = []

    def results(self, node, operands):
        if not isinstance(node.op, ops.Job):
            return super().results(node, operands)
        circuit, evolve = CIRCUIT.nodes
        *preparation, queue = circuit.body.nodes
        body = Region((), [*preparation, *node.body.nodes, queue], circuit.body.results)
        nodes = [circuit.replace(regions=[body]), evolve]
        self.states += self.run(Region((), nodes, CIRCUIT.results), [])
        return []


def run(program, arguments):
    """What the program yields, followed by its jobs' states and what its objects then hold."""
    copies = {id(argument): argument.copy() for argument in arguments}
    arguments, evaluation = [copies[id(argument)] for argument in arguments], WithJobs()
    results = transforms.evaluate_flat(program, arguments, evaluation)
    pairs = zip(program.body.params, arguments, strict=True)
    return [*results, *evaluation.states, *(value for var, value in pairs if is_object(var))]


def random_value(var, length, random):
    """Every size is `length`, and so is an integer `%n`. Other integers are indices below that."""
    if is_object(var):
        return random.uniform(-1, 1, length)
    shape = [size.evaluate(lambda _: length) for size in var.shape]
    if var.dtype.kind == "i":
        return np.full(shape, length if var.name == "n" else length // 2, var.dtype)[()]
    values = random.uniform(-1, 1, shape)
    if var.dtype.kind == "c":
        values = values + 1j * random.uniform(-1, 1, shape)
    return (values > 0 if var.dtype.kind == "b" else values).astype(var.dtype)[()]


def samples(program):
    """Lists of arguments. A short one is left out if it puts an index out of range."""
    params, random = program.body.params, np.random.default_rng(0)
    for length in LENGTHS * 2:
        arguments = [random_value(param, length, random) for param in params]
        try:
            run(program, arguments)
        except (IndexError, ValueError, VerifyError):
            if length > 1:
                raise
            continue
        yield arguments
        objects = [k for k, param in enumerate(params) if is_object(param)]
        if len(objects) > 1:
            # All of the shared arrays may be one and the same.
            yield [arguments[objects[0] if k in objects else k] for k in range(len(params))]


def checked_pass(function):
    def apply(before):
        after = function(before)
        verify(after)
        for arguments in samples(before):
            same(run(after, arguments), run(before, arguments))
        return after

    return apply


def with_body(program, params, nodes, results):
    forms = tuple(map(plain_form, results))
    body = Region(params, nodes, results)
    program = replace(program, body=body, forms=forms, arguments=((), {}), returns=None)
    verify(program)
    return program


def tangent_params(program):
    return [param for param in program.body.params if param.name.startswith("d")]


def random_like(values):
    random = np.random.default_rng(1)
    return [random.uniform(-1, 1, np.shape(value))[()] for value in values]


def jvp(before):
    """Adds the tangents of the float parameters and results, which must match differences."""
    body, builder = before.body, Builder()
    seeds = {p: Var(p.type, f"d_{p.name}") for p in body.params if is_inexact(p)}
    outputs = list(filter(is_inexact, body.results))
    found = transforms.jvp(builder, body.nodes, seeds, outputs)
    tangents = [t or ops.zeros(builder, *o.type) for t, o in zip(found, outputs, strict=True)]
    params, results = [*body.params, *seeds.values()], [*body.results, *tangents]
    after = with_body(before, params, builder.block.nodes, results)

    def moved(arguments, directions, step):
        rest = iter(directions)
        return run(before, [a + step * next(rest) if is_inexact(a) else a for a in arguments])

    for arguments in samples(before):
        directions = random_like(filter(is_inexact, arguments))
        ends = zip(*(moved(arguments, directions, step) for step in (STEP, -STEP)), strict=True)
        slopes = [(right - left) / (2 * STEP) for right, left in ends if is_inexact(left)]
        same(run(after, [*arguments, *directions]), [*run(before, arguments), *slopes], rtol=1e-6)
    return after


@checked_pass
def split(before):
    """Gives the known part, and then the linear part as the one arm of a branch.

    The last result must be linear in the tangents, and the others must not depend on them.
    """
    body, tangents = before.body, tangent_params(before)
    *primals, output = body.results
    known, linear = transforms.split(body.nodes, tangents, [output], primals)
    assert Region((), known, primals).uses.isdisjoint(tangents)
    builder, result = Builder(), Var(output.type, "linear")
    for param, tangent in zip(linear.params, tangents, strict=True):
        ops.define(builder, param, tangent)
    arm = Region((), [*builder.block.nodes, *linear.nodes], linear.results)
    branch = Node(ops.Branch(), [Const(0, INT64)], [result], (), [arm])
    return with_body(before, body.params, [*known, branch], [*primals, result])


def transpose(before):
    """Swaps the tangents for the results' cotangents. The two dot products must be equal."""
    body, builder, tangents = before.body, Builder(), tangent_params(before)
    known = [param for param in body.params if param not in tangents]
    cotangents = [Var(result.type, "cotangent") for result in body.results]
    results = transforms.transpose(builder, Region(tangents, body.nodes, body.results), cotangents)
    after = with_body(before, [*known, *cotangents], builder.block.nodes, results)

    def dot(lefts, rights):
        return sum(np.vdot(left, right) for left, right in zip(lefts, rights, strict=True))

    for arguments in samples(before):
        values, outputs = dict(zip(body.params, arguments, strict=True)), run(before, arguments)
        seeds = random_like(outputs)
        pulled_back = run(after, [*map(values.get, known), *seeds])
        same(dot(pulled_back, map(values.get, tangents)), dot(seeds, outputs))
    return after


def structural_zeros(before):
    """Every result must be finite, and equal to what it was wherever that was finite."""
    body, builder, tangents = before.body, Builder(), tangent_params(before)

    def derivative(inner, seeds):
        return Cloning(tangents, seeds).inline(inner, body)

    results = transforms.keeping_structural_zeros(builder, tangents, derivative)
    after = with_body(before, body.params, builder.block.nodes, results)
    for arguments in samples(before):
        wanted = [np.where(np.isfinite(value), value, 0) for value in run(before, arguments)]
        same(run(after, arguments), wanted)
    return after


def batch(before):
    """The first parameter counts up to the first size. The results must be those of a loop."""
    (counter, *params), builder = before.body.params, Builder()
    body = Region([counter], before.body.nodes, before.body.results)
    results = transforms.map_over(builder, Size.of(before.sizes[0]), body)
    after = with_body(before, params, builder.block.nodes, results)
    for _, *arguments in samples(before):
        rows = [run(before, [np.int64(i), *arguments]) for i in range(len(arguments[0]))]
        stacks = run(after, arguments)
        if rows:
            same(stacks, [np.stack(values) for values in zip(*rows, strict=True)])
    return after


TRANSFORMATIONS = {
    "jvp": jvp,
    "split": split,
    "transpose": transpose,
    "structural-zeros": structural_zeros,
    "batch": batch,
}
