"""The layouts that compiled code, the runtime library, CPython and NumPy agree on."""

from qiln.native.abi import numpy_errstate, numpy_routines
from qiln.native.abi.cpython import immortal, permanent, python_api
from qiln.native.abi.numpy_errstate import STRICT_BITS, has_strict_errstate
from qiln.native.abi.numpy_routines import api, blas
from qiln.native.abi.primitives import (
    Word,
    address,
    atomic_add,
    atomic_load,
    atomic_replace,
    c,
    int32,
    lowest,
    stack,
    state,
    times,
)
from qiln.native.abi.records import (
    ANY_SIZE,
    ARRAY_WORDS,
    BIN_SHIFT,
    BINS,
    BOX_WORDS,
    CONTEXT_WORDS,
    COPY_WORDS,
    FIELDS,
    HEADER_WORDS,
    HOST_CALL,
    NOT_ONE,
    PORT,
    PORT_WORDS,
    PRODUCT_WORDS,
    PYTHON_ERROR,
    QUARANTINE,
    SAME_SIZE,
    SHARED_LOOP_WORDS,
    STATE,
    STEP,
    STEP_WORDS,
    TABLE,
    TEAM_WORDS,
    Boxing,
    Form,
    Record,
    array_words,
    offset_of,
    words,
)
from qiln.native.abi.support import check_support
