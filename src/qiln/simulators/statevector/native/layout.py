"""The simulator's records. A set of wires is a mask over the bits of an amplitude's index."""

from __future__ import annotations

from enum import IntEnum

from qiln.native.abi import Complexes, Floats, Pointer, Record, Word, inline

MATRIX_BYTES = 4 * Complexes.SIZE
"""The size of a 2x2 matrix, which is stored by rows."""
SUMS_BYTES = 2 * MATRIX_BYTES
"""An adjoint sweep sums a 2x2 matrix for each half of an op."""


class Form(IntEnum):
    """What an op does.

    It applies a 2x2 matrix to pairs of amplitudes, a phase that depends on the parity of `signs`,
    or a table of phases. From `MATRIX` on, it applies an array of the user's.
    """

    PAIR, PARITY, TABLE, MATRIX, DIAGONAL, STATE = range(6)


class Pattern(IntEnum):
    """The shape of a 2x2 matrix, where that allows a quicker loop. `EXCHANGE` is X."""

    GENERAL, DIAGONAL, EXCHANGE = range(3)


class Row(Record):
    """One row of a queue, as `ops/quantum/gates.py` describes. Its masks have wire k in bit k."""

    code: Word
    fixed: Word
    value: Word
    flip: Word
    signs: Word


class Core(Record):
    """A `gates.Core`: `constant + cos(x) * cosine + sin(x) * sine`, with x = frequency * angle."""

    frequency: Word
    pattern: Word
    constant: Complexes = inline(MATRIX_BYTES)
    cosine: Complexes = inline(MATRIX_BYTES)
    sine: Complexes = inline(MATRIX_BYTES)
    generator: Complexes = inline(MATRIX_BYTES)


cores = Core()
"""The table of all cores, by their code. `build.py` supplies its contents."""


class Op(Record):
    """A decoded row, or several that are fused.

    It acts on the indices with `index & mask == bits`, and pairs each with `index ^ flip`.
    """

    form: Word
    mask: Word
    bits: Word
    flip: Word
    signs: Word
    # The bits along which it mixes amplitudes, and all the bits that it depends on.
    dense: Word
    touches: Word
    # `halves` has a matrix for each value of the `selector` bit, or NULL for the identity.
    selector: Word
    pattern: Word
    done: Word
    halves: Pointer[Complexes] = inline(16)
    # The rows that were fused into it form a list, from `latest` through `earlier`. Each keeps its
    # `own` matrix, and has a bit in `own_halves` for each half that it acts on.
    own_halves: Word
    earlier: Op
    latest: Op
    # Its row in the queue. `rate` is 1 if that has an angle, -1 if it is also inverted, and else 0.
    position: Word
    rate: Word
    generator: Complexes
    # Only an array of the user's has these two.
    wires: Word
    inverse: Word
    own: Complexes = inline(MATRIX_BYTES)
    fused: Complexes = inline(2 * MATRIX_BYTES)


class Job(Record):
    """One run of a queue. `psi` is the state, and an adjoint sweep takes `phi` back with it."""

    psi: Word
    phi: Word
    qubits: Word
    # An amplitude is known to be zero if its index has a bit outside `live`.
    live: Word
    rows: Row
    angles: Floats
    matrices: Word
    lists: Word
    gradient: Floats
    # The current pass runs the `chosen` ops on blocks that span the `local` bits, one block for
    # each subset of the `outer` bits. If `packed`, a block is first copied to scratch memory.
    chosen: Pointer[Op]
    chosen_count: Word
    local: Word
    outer: Word
    packed: Word
    # The blocks are grouped in `pieces` for the threads. In an adjoint sweep, each piece has two
    # matrices in `sums` for each chosen op.
    pieces: Word
    sums: Word
    offsets: Word
