"""Arithmetic on traced numbers, and unions of numbers whose type depends on the path taken.

`arithmetic.py` has the operators, `predicates.py` the conditions and checks that all rules use, and
`mixed.py` explains the unions.
"""

from qiln.trace.numbers import arithmetic
from qiln.trace.numbers.arithmetic import COMPARISONS, BoolLogic, only_element, truth
from qiln.trace.numbers.conditions import Conditions, arm_taken, assume_arms, assume_value
from qiln.trace.numbers.kinds import PYTHON_INT, Kind, in_order, layout
from qiln.trace.numbers.mixed import (
    UNBOUNDED,
    Bounds,
    Mixed,
    assembled,
    bounds_of,
    by_case,
    cases_of,
    each_case,
    either,
    flag_of,
    kinds_of,
    mix,
    payload_of,
    position_of,
)
from qiln.trace.numbers.nesting import direct_parts, leaves_of, mapped, with_parts
from qiln.trace.numbers.predicates import (
    all_of,
    compare_sizes,
    if_negative,
    negation,
    raise_at_run_time,
    require,
    select_size,
)
from qiln.trace.numbers.signs import avoid_complex
