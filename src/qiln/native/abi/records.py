"""The records that Python, the runtime library and compiled programs share."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from enum import IntEnum

FIELDS: dict[str, tuple[int, int]] = {}
"""Each field's offset in bytes and width in bits. A field of no width stands for its address."""

Words = ctypes.Array[ctypes.c_int64]


def words(values: Iterable[int]) -> Words:
    listed = list(values)
    return (ctypes.c_int64 * len(listed))(*listed)


class Record:
    """Fields of one word each, unless a `:bits` suffix says otherwise."""

    def __init__(self, fields: str, start: int = 0) -> None:
        self.names = []
        for k, field in enumerate(fields.split()):
            name, _, bits = field.partition(":")
            place = start + 8 * k, int(bits or 64)
            assert FIELDS.setdefault(name, place) == place, f"{name} has two places"
            self.names.append(name)

    def pack(self, **values: int) -> list[int]:
        assert values.keys() <= set(self.names)
        return [values.get(name, 0) for name in self.names]


def offset_of(field: str) -> int:
    return FIELDS[field][0]


HEADER = Record("references block capacity previous next")
"""Lies behind a buffer's bytes, which start at `block`. A caller's array has no `block`."""
CONTEXT = Record("references block capacity previous next spare boxes dead vacant bins:0")
"""One call. It heads the ring of its buffers, and is itself the header of all read-only data."""
BOX = Record("references held older behind")
"""A counted reference to a Python object, as `runtime/boxes.py` describes."""
BOX_WORDS = len(BOX.names)
ARRAY = Record("buffer data rank itemsize shape:0")
"""The strides follow the shape. A scalar has rank 0, and its bytes where a shape would be."""
BINS, BIN_SHIFT = 16, 7
"""Bin `k` of a context lists freed buffers of `k << BIN_SHIFT` bytes. Word 0 marks those in use."""
HEADER_WORDS, CONTEXT_WORDS, ARRAY_WORDS = len(HEADER.names), len(CONTEXT.names) - 1 + BINS, 4


def array_words(rank: int) -> int:
    return ARRAY_WORDS + 2 * max(rank, 1)


STATE = Record(
    "attention main_thread ticking raised turn_key floor_key stack_query threads "
    "plain_python errstate missing handler mutex condition quarantine page anonymous "
    "count_cores scratch_key errno_query "
    "started leaked running busy claim pending sleepers team cloned stash turns discarded"
)
"""The process's one record: the thread pool, spare buffers, and what the entry point needs.

Loops read `attention` all the time, so what else is often written lies in other cache lines.
"""
QUARANTINE = 256
"""How many freed blocks the debug allocator keeps out of use."""
Record("ticked:32")
Record("cancelling:32", 4)
"""The two halves of `attention`."""
Record("half_word:32")
TEAM = Record("job job_arguments extent stride span first_failure")
"""The threads on one kernel. A chunk has `stride` iterations, and runs `span` of them at a time."""
SHARED_LOOP = Record("iterations captured evidence evidence_words verdicts")
"""Each chunk leaves what it returns among the `verdicts`, and a failure's values in `evidence`."""
TEAM_WORDS, SHARED_LOOP_WORDS = len(TEAM.names), len(SHARED_LOOP.names)
COPY = Record("original target target_strides last_axis run_bytes")
"""The axes after `last_axis` are contiguous on both sides, and make up a run of bytes."""
PRODUCT = Record("left right product multiply pack lanes parts share cuts_rows")
"""Each matrix of the product is cut into `parts`, which have a `share` of its rows or columns."""
COPY_WORDS, PRODUCT_WORDS = len(COPY.names), len(PRODUCT.names)
BLAS = Record("gemm gemv one zero largest")

TABLE = Record(
    "main positional keywords steps step_count inputs input_count input_words outputs "
    "output_count output_words boxing finish passed passed_count fail overlap releases_gil "
    "strict"
)
STEP = Record("action source operand first_dict second_dict")
PORT = Record("slot form dimensions element_size dtype kind layout sizes partner origin")
"""A parameter or a result. `slot` is its record's offset among the inputs or outputs.

A written parameter and its final value are each other's `partner`.
"""
HOST_CALL = Record("function operand_ports operand_count value_ports value_count conform blame")
"""A host op. `conform` and `blame` are Python functions, for unusual results and for errors."""
STEP_WORDS, PORT_WORDS = len(STEP.names), len(PORT.names)
PYTHON_ERROR = -1
"""What a program returns when Python code has set an exception, or it has been told to stop."""
ANY_SIZE, NOT_ONE, SAME_SIZE = -1, -2, -3
"""Codes in a port's `sizes`. `SAME_SIZE - k` asks for the size in word `k` of the inputs."""


class Form(IntEnum):
    ARRAY = 0
    NUMPY_SCALAR = 1
    BOOL = 2
    INT = 3
    FLOAT = 4
    COMPLEX = 5
    UNSIGNED = 6
    OBJECT = 7


class Boxing(IntEnum):
    NONE = 0
    SINGLE = 1
    TUPLE = 2
    PYTHON = 3


# CPython's and NumPy's own structs, whose layouts `native/abi/support.py` checks against live
# objects.
Record("ob_type payload:0", object.__basicsize__ - 8)
Record(
    "np_data np_rank:32 np_shape np_strides np_base np_dtype np_flags:32 "
    "np_weak np_info np_handler",
    object.__basicsize__,
)
Record("np_scalar_type np_letters:32 np_dtype_flags np_itemsize", object.__basicsize__)
"""A dtype. The bytes of `np_letters` are its kind, its type and its byte order."""
Record("np_error_modes:32")
Record("four_bytes:32")
