"""The simulator's records, and the primitives that it has beyond the runtime library's.

A *number* is a complex128. A *wave* is one or more neighbouring amplitudes of the state's dtype.
Both have `+`, `-` and `*`, and a float or complex literal is a number.
"""

from __future__ import annotations

from typing import Any

from qiln.native.abi import Record

SIZE = STEP = 0
"""The bytes of an amplitude and of a wave. The translation sets them."""
LANES = 0
"""The bits of an index that lie within a wide wave."""
NUMBER, MATRIX = 16, 64

OP = Record(
    "op_form mask bits flip signs dense touches selector pattern done halves:0 second_half "
    "own_halves earlier latest position rate generator wires inverse own:0"
)
"""A step, or several that are fused.

It acts where an index's `mask` holds `bits`, on pairs that differ by `flip`. It has a matrix for
each value of its `selector` bit, or 0 for none. It mixes amplitudes along the bits in `dense`.
`latest` and `earlier` lead through the steps that it holds, each with its `own` matrix.
"""
FUSED = 8 * (len(OP.names) - 1) + MATRIX
OP_BYTES = FUSED + 2 * MATRIX
PAIR, PARITY, TABLE, WHOLE = range(4)
"""The forms: a 2x2 matrix, a phase that depends on the parity of `signs`, a table of phases, and
from `WHOLE` on a matrix, a diagonal or a prepared state of the user's.
"""
GENERAL, DIAGONAL, EXCHANGE = range(3)

JOB = Record(
    "psi phi qubits live rows angles matrices lists gradient chosen chosen_count local outer "
    "packed pieces sums offsets"
)
"""`psi` is the state, and `phi` the one that an adjoint sweep takes back with it.

Amplitudes are zero unless their index lies in `live`. A pass runs the `chosen` ops on each block.
The blocks span the `local` bits, and are copied to the thread's scratch memory if `packed`.
"""
JOB_WORDS = len(JOB.names)

cores: Any = None
"""For each core: its frequency, its pattern, its series of three matrices and its generator."""
CORE_BYTES = NUMBER + 4 * MATRIX

wave: Any = None
number: Any = None
real: Any = None
"""These load from an address. `real` loads a float64 as a number."""
put: Any = None
put_real: Any = None
spread: Any = None
"""A number in every amplitude of a wave. `total` is their sum, and `widened` keeps them apart."""
total: Any = None
widened: Any = None
conj: Any = None
imag: Any = None
scaled: Any = None
"""`scaled(z, x)` is `z` times the real part of `x`."""
signed: Any = None
"""`signed(z, k)` is `z` times `(-1)**k`."""
turn: Any = None
"""`exp(i·x)`"""
exceeds: Any = None
ones: Any = None
"""The number of bits that are set."""
lowest: Any = None
"""The position of the lowest one."""
mirrored: Any = None
"""A word with its bits in the opposite order."""
wide: Any = None
"""`wide(kernel)` is the form of a kernel whose waves fill a vector register."""
