"""Python's data model on traced values: calls, attributes, operators and built-ins."""

from qiln.trace.calls import containers, errstate
from qiln.trace.calls.attributes import get_attribute, get_method, set_attribute
from qiln.trace.calls.builtins import (
    contains,
    identical,
    logical_not,
    python_type,
    to_float,
    to_int,
    truth,
)
from qiln.trace.calls.dispatch import Callback, call, with_arrays
from qiln.trace.calls.errstate import inner_modes
from qiln.trace.calls.foreign import adopt, is_key_known, map_children, move_to_python, watching
from qiln.trace.calls.operators import (
    apply_operator,
    by_position,
    get_item,
    iterate,
    iterator_of,
    set_item,
)
from qiln.trace.calls.protocols import (
    Direct,
    Handle,
    Inlined,
    Interpreted,
    aware,
    held_by,
    is_outside,
    needs_python,
)
from qiln.trace.calls.reach import MUTATORS, Reach, uses_of
