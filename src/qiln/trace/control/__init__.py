"""Run-time branches, loops and recursion, and the joining of the values that their paths leave."""

from qiln.trace.control import flow, recursive_calls
from qiln.trace.control.choices import (
    each_kind,
    each_object,
    resolved,
    select,
    shared_class,
    subscript,
)
from qiln.trace.control.empty_lists import (
    EmptyListPlan,
    empty_or_not,
    keep_item_types,
    may_be_empty,
)
from qiln.trace.control.flow import raise_at_run_time
from qiln.trace.control.merge import describe, window_numbers
from qiln.trace.control.recursive_calls import Recursions
from qiln.trace.control.splitting import as_choice, each_type, promoted, unions_in
