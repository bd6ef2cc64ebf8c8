"""The records and constants that Python, the runtime library and compiled programs share.

A record that only the runtime library sees is declared beside the routines that use it.
"""

from __future__ import annotations

from enum import IntEnum

from qiln.native.abi.cpython import NumpyDtype
from qiln.native.abi.record_types import Record, Word, inline

PYTHON_ERROR = -1
"""What a program returns when Python code has set an exception, or it has been told to stop."""
MAX_CHUNKS = 64
"""The most pieces that a kernel or a loop is cut into for the threads."""
CHUNK_WORK = 60_000
"""The least work that is worth a chunk, in additions."""
DEBUG_RING = 256
"""How many freed blocks the debug allocator keeps out of use."""
ANY_SIZE, NOT_ONE, SAME_SIZE = -1, -2, -3
"""Codes in `ValueSpec.sizes`. `SAME_SIZE - k` asks for the size in word `k` of the inputs."""


class Header(Record):
    """Counts the references to a buffer, and lies behind its bytes, which start at `block`.

    A caller's array has no `block`. All the buffers of one call are linked in a ring.
    """

    references: Word
    block: Word
    capacity: Word
    previous: Header
    next: Header


class Array(Record):
    """An array that is passed between a program and the runtime library.

    The strides, in bytes, follow the shape. A scalar has rank 0, and its bytes are in `shape`.
    """

    buffer: Header
    data: Word
    rank: Word
    itemsize: Word
    shape: Word = inline(0)


def array_size(rank: int) -> int:
    """The bytes of an `Array` with its shape and its strides."""
    return Array.SIZE + 16 * max(rank, 1)


class State(Record):
    """The process's one record: the thread pool, spare buffers, and what the entry point needs."""

    # Loops read `poll_flag` all the time. The fields that are seldom written come next, so that
    # the busy ones lie in other cache lines.
    poll_flag: Word
    main_thread: Word
    ticking: Word
    raised: Word
    # The keys of thread-local variables, and the C library's `pthread_getattr_np`.
    claim_key: Word
    floor_key: Word
    stack_query: Word
    threads: Word
    # Python objects: two context variables, `MISSING`, and NumPy's memory handler.
    plain_python: Word
    errstate: Word
    missing: Word
    handler: Word
    mutex: Word
    condition: Word
    # These three are 0 unless the debug allocator is on.
    debug_ring: Word
    page: Word
    mmap_flags: Word
    count_cores: Word
    scratch_key: Word
    errno_query: Word
    started: Word
    leaked: Word
    """How many buffers were still live when a program returned. Each is a compiler bug."""
    running: Word
    # The pool's current task, as `runtime/threads.py` describes.
    busy: Word
    unclaimed: Word
    pending: Word
    sleepers: Word
    task: Word
    cloned: Word
    """About how many bytes have been copied because a buffer could not be used where it was."""
    spare: Header
    debug_allocations: Word
    debug_frees: Word
    lenient_errstate: Word
    """The last of NumPy's error states that a call found not to be strict. It holds a reference."""


state = State()
"""In the runtime's language, a global record stands for the linked symbol of its name."""


class Blas(Record):
    """The routines for one dtype, the addresses of its 1 and 0, and the largest size they take."""

    gemm: Word
    gemv: Word
    syrk: Word
    one: Word
    zero: Word
    largest: Word


TILE_ROWS = 6
"""The rows of a tile. At two registers each, they leave four of sixteen for the factors."""
SWEPT_ROWS = 4
"""The rows that meet a vector together."""


class Tiles(Record):
    """The routines of `llvm/tiles.py` for tiles of so many `lanes`. A number is the most rows."""

    lanes: Word
    pack_right: Word
    pack_left: Word
    multiply_2: Word
    multiply_4: Word
    multiply_6: Word
    stream_1: Word
    stream_2: Word
    stream_4: Word
    stream_6: Word
    dots: Word
    sweep: Word
    sweep_one: Word


class Layers(Record):
    """Sums across rows, as `count` layers of `height` rows, in `parts` of `width` columns."""

    height: Word
    width: Word
    count: Word
    parts: Word


class Form(IntEnum):
    """What a value is on Python's side."""

    ARRAY = 0
    NUMPY_SCALAR = 1
    BOOL = 2
    INT = 3
    FLOAT = 4
    COMPLEX = 5
    UNSIGNED = 6
    OBJECT = 7


class ValueSpec(Record):
    """How a parameter or a result is converted from or to a Python object of the class `kind`.

    `slot` is the offset of its `Array` among the inputs or the outputs. A parameter that is written
    and its final value are each other's `partner`. `origin` is the step that found the caller's
    own array, of which the parameter may be a copy.
    """

    slot: Word
    form: Word
    rank: Word
    itemsize: Word
    dtype: NumpyDtype
    kind: Word
    layout: Word
    sizes: Word
    partner: ValueSpec
    origin: Word


class GuardStep(Record):
    """An `ir.Step`, which fetches or tests an object. A global is looked up in the two dicts.

    A step `owns` a reference to what it fetches, unless the caller or the table keeps that alive.
    If the next step tests a global for identity, this one does so too, with `expected`.
    """

    action: Word
    source: Word
    operand: Word
    first_dict: Word
    second_dict: Word
    owns: Word
    expected: Word
    reads_code: Word
    """Whether it fetches `__code__`, for which functions have a quicker accessor."""


class Boxing(IntEnum):
    """How the tuple of a program's results becomes the result of the call."""

    NONE = 0
    SINGLE = 1
    TUPLE = 2
    PYTHON = 3


class Variant(Record):
    """All that the entry point needs to test a call and run one program. `cpu.Table` fills it."""

    main: Word
    positional: Word
    keywords: Word
    steps: GuardStep
    step_count: Word
    inputs: ValueSpec
    input_count: Word
    input_words: Word
    outputs: ValueSpec
    output_count: Word
    output_words: Word
    boxing: Word
    finish: Word
    passed: Word
    passed_count: Word
    fail: Word
    overlap: Word
    runs_long: Word
    brief_size: Word
    """A call ends within microseconds if no axis is this long, and then keeps the GIL."""
    strict: Word


class HostCall(Record):
    """A host op. `conform` and `add_line` are Python functions, for unusual results and errors."""

    function: Word
    operands: ValueSpec
    operand_count: Word
    values: ValueSpec
    value_count: Word
    conform: Word
    add_line: Word
