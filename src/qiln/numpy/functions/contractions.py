"""`einsum` and `tensordot`. A pair of operands becomes a matrix product where it is one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.ir import ONE, ZERO, Failure, Size, identity_index, product
from qiln.numpy.base import as_array, broadcast_shape, require_equal, several_axes, stretched
from qiln.numpy.functions.reducing import deliver, reduce
from qiln.numpy.functions.shapes import reshape
from qiln.trace.core import Array, Unsupported, implements, supported

Labels = Sequence[Any]


def _arranged(array: Array, labels: Labels, order: Labels, sizes: dict[Any, Size]) -> Array:
    """A view with one axis for each label in `order`. A repeated label takes a diagonal."""
    array = stretched(array, tuple(sizes[label] for label in labels))
    axes = identity_index(len(order))
    index = tuple(axes[order.index(label)] if label in order else ZERO for label in labels)
    return array.window(index, tuple(sizes[label] if label in labels else ONE for label in order))


def _summed(array: Any, count: int, dtype: Any) -> Any:
    return reduce(np.add, array, tuple(range(-count, 0)), dtype) if count else array


def _pair(
    a: Array, left: Labels, b: Array, right: Labels, kept: Labels, sizes: dict[Any, Size]
) -> tuple[Any, Labels]:
    """Contract two operands. Returns the result and its labels, which are those in `kept`."""
    batch = [label for label in kept if label in left and label in right]
    rows = [label for label in kept if label in left and label not in right]
    columns = [label for label in kept if label in right and label not in left]
    inner = [label for label in dict.fromkeys([*left, *right]) if label not in kept]
    result, dtype = [*batch, *rows, *columns], supported(np.result_type(a.dtype, b.dtype))
    if rows and columns and inner and all(label in left and label in right for label in inner):

        def matrix(array: Array, labels: Labels, *groups: Labels) -> Array:
            joined = [product(sizes[label] for label in group) for group in groups]
            shape = [sizes[label] for label in batch] + joined
            return reshape(_arranged(array, labels, [*batch, *groups[0], *groups[1]], sizes), shape)

        matrices = np.matmul(matrix(a, left, rows, inner), matrix(b, right, inner, columns))
        return reshape(matrices, [sizes[label] for label in result]), result
    # It is no matrix product, so broadcast, multiply and sum.
    order = result + inner
    products = np.multiply(_arranged(a, left, order, sizes), _arranged(b, right, order, sizes))
    return _summed(products, len(inner), dtype), result


def _contract(arrays: Sequence[Array], inputs: Sequence[Labels], output: Labels) -> Any:
    seen: dict[Any, list[tuple[Size]]] = {}
    for array, labels in zip(arrays, inputs, strict=True):
        for label, size in zip(labels, array.extents, strict=True):
            seen.setdefault(label, []).append((size,))
    sizes = {label: broadcast_shape(shapes)[0] for label, shapes in seen.items()}
    dtype = supported(np.result_type(*(array.dtype for array in arrays)))
    value: Any = arrays[0] if arrays[0].dtype == dtype else arrays[0].astype(dtype)
    labels = inputs[0]
    # Contract from left to right, and sum over each label as soon as no later operand has it.
    for k in range(1, len(arrays)):
        needed = dict.fromkeys([*output, *(label for later in inputs[k + 1 :] for label in later)])
        value, labels = _pair(as_array(value), labels, arrays[k], inputs[k], list(needed), sizes)
    inner = [label for label in dict.fromkeys(labels) if label not in output]
    value = _summed(_arranged(as_array(value), labels, [*output, *inner], sizes), len(inner), dtype)
    return value if output else value[()]


def _labels(text: str, spare: int) -> list[Any]:
    """Letters, and negative numbers for the axes that `...` stands for."""
    before, dots, after = text.partition("...")
    if (
        not all(c.isascii() and c.isalpha() for c in before + after)
        or spare < 0
        or (spare and not dots)
    ):
        raise ValueError(f"einstein sum subscripts {text!r} do not fit their operand")
    return [*before, *range(-spare, 0), *after]


@implements(np.einsum)
def _einsum(subscripts: Any, /, *operands: Any, out: Any = None, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise Unsupported
    texts, arrow, result = subscripts.replace(" ", "").partition("->")
    arrays = list(map(as_array, operands))
    if len(arrays) != len(texts.split(",")):
        raise ValueError("the number of operands is not that of the einstein sum subscripts")
    pairs = zip(texts.split(","), arrays, strict=True)
    inputs = [_labels(text, len(a.extents) - len(text.replace("...", ""))) for text, a in pairs]
    counts = Counter(label for labels in inputs for label in labels)
    spare = sum(isinstance(label, int) for label in counts)
    # Without `->`, the output has the labels that occur once, in alphabetical order.
    once = sorted(label for label, count in counts.items() if count == 1 and isinstance(label, str))
    output = _labels(result if arrow else "..." + "".join(once), spare)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ValueError(f"einstein sum output {result!r} repeats a subscript, or has a new one")
    return deliver(_contract(arrays, inputs, output), out)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = as_array(a), as_array(b)
    if not isinstance(axes, tuple | list):
        axes = list(range(-int(axes), 0)), list(range(int(axes)))
    mine, theirs = several_axes(axes[0], len(a.extents)), several_axes(axes[1], len(b.extents))
    pairs = [(a.extents[i], b.extents[j]) for i, j in zip(mine, theirs, strict=True)]
    require_equal(pairs, Failure(ValueError, "shape-mismatch for sum"))
    left = list(range(len(a.extents)))
    right = [mine[theirs.index(j)] if j in theirs else len(left) + j for j in range(len(b.extents))]
    return as_array(_contract([a, b], [left, right], [k for k in left + right if k not in mine]))
