"""Run-time branches, loops and recursion, and the joining of the values that their paths leave.

Start with `flow.py`, which traces each path and undoes it, and then `joins.py`, which turns what
the paths left into results and carries. `choices.py` and `union_splitting.py` go the other way:
they branch on a union, so that the code in each arm sees one type.
"""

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
from qiln.trace.control.joins import describe
from qiln.trace.control.permutations import Forgotten
from qiln.trace.control.recursive_calls import Recursions
from qiln.trace.control.union_splitting import as_choice, each_type, promoted, unions_in
