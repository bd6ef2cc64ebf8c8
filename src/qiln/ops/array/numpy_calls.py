"""Ops that call NumPy's compiled routines: ufunc loops (LAPACK among them), sorts and draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    BOOL,
    INDEX,
    INT64,
    Evaluator,
    Node,
    Op,
    Operand,
    Type,
    frozen,
    identity_index,
    require,
)
from qiln.ops.array.indexing import gather, reshape
from qiln.ops.array.matrix_multiply import transposed
from qiln.ops.array.ufunc_table import PARTIALS, chain_rule
from qiln.ops.core import Batch, Batchable, Cotangents, Differentiable, Linear, Tangent, Tangents

LAPACK = "numpy.linalg._umath_linalg"
LOOP_DERIVATIVES: dict[str, Callable[[Tangents, Node, Sequence[Tangent]], list[Tangent]]] = {}
"""The rules of ufuncs on whole matrices, by full name. `lapack_derivatives.py` adds them."""


@frozen
class UfuncLoop(Linear):
    """The inner loop of one of NumPy's ufuncs, along the first axis of all operands and results.

    The node's sizes are the loop's dimensions. The last result tells whether it signalled an
    invalid operation, which is how NumPy's wrappers of LAPACK report failure. If it `overwrites`
    its first operand, the first result is what that has become.
    """

    name = "ufunc_loop"
    ufunc: str
    types: str
    overwrites: bool = False

    def shareable(self, node: Node) -> bool:
        return not self.overwrites

    @property
    def function(self) -> Any:
        module, _, name = self.ufunc.rpartition(".")
        return getattr(import_module(module), name)

    def verify(self, node: Node) -> None:
        *results, failed = node.results[self.overwrites :]
        arrays = (*node.operands, *results)
        require(failed.type == Type(BOOL), "the last result is a flag")
        require(all(a.shape[:1] == node.sizes[:1] for a in arrays), "all share their first axis")
        dtypes = [np.dtype(char) for char in self.types.replace("->", "")]
        require(dtypes == [array.dtype for array in arrays], "the dtypes are the loop's")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        signals: list[str] = []
        # Copies, since the loop may overwrite its first operand.
        inputs = [np.array(value) for value in values]
        with np.errstate(invalid="call", call=lambda kind, _: signals.append(kind)):
            results = self.function(*inputs, signature=self.types)
        results = results if isinstance(results, tuple) else (results,)
        return [*inputs[: self.overwrites], *results, np.bool_(bool(signals))]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        if rule := LOOP_DERIVATIVES.get(self.ufunc):
            found = rule(cx, node, tangents)
        elif (name := self.ufunc.rpartition(".")[2]) in PARTIALS:
            found = [chain_rule(cx, name, node.operands, node.results[0], tangents)]
        else:
            return None
        # The remaining results, such as the flag, have no tangent.
        return [*found, *[None] * (len(node.results) - len(found))]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return self.ufunc in (f"{LAPACK}.solve", f"{LAPACK}.solve1") and not linear[0]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        # Only `solve` is linear, and its transpose solves with the transposed matrix.
        matrix, right = node.operands
        operands = transposed(cx.builder, matrix), cotangents[0]
        types = [result.type for result in node.results]
        cx.add(right, cx.builder.emit_several(self, operands, types, node.sizes)[0])


@frozen
class Sort(Differentiable, Batchable):
    """Sorts each row of a matrix as NumPy does. If `indirect`, it gives positions instead."""

    name = "sort"
    stable: bool
    indirect: bool

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(len(source.shape) == 2, "it takes a matrix")
        wanted = (INT64 if self.indirect else source.dtype, source.shape)
        require(node.result.type == wanted, "the result's type is wrong")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [(np.argsort if self.indirect else np.sort)(values[0], stable=self.stable)]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        (source,), (row, _, column) = node.operands, identity_index(3)
        # Each tangent moves with its element. In the gather, `$2` is an element of `order`.
        argsort = Sort(stable=True, indirect=True)
        order = cx.builder.emit(argsort, [source], Type(INT64, source.shape))
        return [gather(cx.builder, cx.dense(tangents[0], source), (row, column), [order])]

    def batch(self, cx: Batch, node: Node) -> Operand:
        rows, length = node.result.shape
        source = reshape(cx.builder, cx.stacked(node.operands[0]), (cx.size * rows, length))
        result = cx.builder.emit(self, [source], Type(node.result.dtype, source.shape))
        return reshape(cx.builder, result, (cx.size, rows, length))


GENERATOR_WORDS = 6
"""PCG64's state and increment, low halves first, a flag for 32 spare bits, and those bits."""
PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def generator_words(generator: np.random.Generator) -> tuple[np.uint64, ...]:
    state: Any = generator.bit_generator.state
    halves = (divmod(state["state"][name], 2**64)[::-1] for name in ("state", "inc"))
    words = [*next(halves), *next(halves), state["has_uint32"], state["uinteger"]]
    return tuple(map(np.uint64, words))


def set_generator_words(generator: np.random.Generator, words: Sequence[Any]) -> None:
    low, high, step_low, step_high, has_spare, spare = map(int, words)
    generator.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": high << 64 | low, "inc": step_high << 64 | step_low},
        "has_uint32": has_spare,
        "uinteger": spare,
    }


@frozen
class Draw(Op):
    """NumPy's own stream of random numbers, from one of the methods of its `Generator`.

    The first operands and results are the generator's words. `integers` also takes its least and
    its greatest value. The last result is a scalar or a vector.
    """

    name = "draw"
    method: str

    def verify(self, node: Node) -> None:
        *words, values = node.results
        bounds = [INDEX, INDEX] if self.method == "integers" else []
        state = [Type(ir.UINT64)] * GENERATOR_WORDS
        require([word.type for word in words] == state, "it gives the generator's words")
        require([o.type for o in node.operands] == state + bounds, "it takes words and bounds")
        require(len(values.shape) < 2, "it gives a scalar or a vector")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        generator = np.random.Generator(np.random.PCG64(0))
        set_generator_words(generator, values[:GENERATOR_WORDS])
        bounds = values[GENERATOR_WORDS:]
        options = {"endpoint": True} if bounds else {}
        size = cx.shape(node.results[-1].shape)
        drawn = getattr(generator, self.method)(*bounds, size=size, **options)
        return [*generator_words(generator), drawn]
