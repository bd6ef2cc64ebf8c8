"""The state of a trace, and the stand-ins for numbers and arrays."""

from qiln.trace.core import faults
from qiln.trace.core.array_likes import (
    converted,
    is_converted_by,
    is_numpys,
    offers_array,
    stands_for_array,
)
from qiln.trace.core.context import Trace, Upcalls, active, current
from qiln.trace.core.fallback_sites import WHOLE_FUNCTION, Fallback
from qiln.trace.core.faults import Suspects
from qiln.trace.core.imports import is_lazy, is_loaded, may_import_now, resolve
from qiln.trace.core.layouts import (
    chosen_order,
    code_of,
    copied,
    elementwise,
    held_in_c_order,
    in_coded_order,
    in_memory,
    is_c_ordered,
    known_order,
    laid_like,
    laid_out,
    long_axes,
    needs_strides,
)
from qiln.trace.core.libraries import (
    TracedPackage,
    is_own,
    is_own_file,
    is_user_class,
    is_user_function,
    is_user_module,
    package_of,
)
from qiln.trace.core.limits import Limits
from qiln.trace.core.memory_order import LayoutPlan, Layouts, needs_exact_views, needs_layouts
from qiln.trace.core.plan import (
    History,
    Options,
    Plan,
    Retrace,
    Signal,
    Stream,
    Unreachable,
    Unroll,
)
from qiln.trace.core.provenance import Provenance, are_short
from qiln.trace.core.purity import (
    CALLS_FIRST,
    CONTAINERS,
    PLACEHOLDER,
    VIEWS,
    Purity,
    bar_of_range,
    is_constant,
    is_freezable,
    is_holder,
    is_isolated,
    is_numerical,
    is_progress_bar,
    is_reporter,
    is_scipy_distribution,
    only_reads,
    purity_of,
    result_type,
)
from qiln.trace.core.scopes import Memo, Scope
from qiln.trace.core.steps import Axes, Parameter, Source, Steps
from qiln.trace.core.storage import (
    CarriedArrays,
    Link,
    Order,
    State,
    States,
    Storage,
    View,
    any_of,
    named_origin,
    next_serial,
    refuse_views,
    respelled,
    settle,
)
from qiln.trace.core.tracers import (
    ALWAYS,
    ATTRIBUTES,
    DTYPE_ADVICE,
    FUNCTIONS,
    PYTHON_DTYPES,
    Array,
    Function,
    Method,
    RunTime,
    Scalar,
    Tracer,
    Unsupported,
    as_operand,
    as_size,
    call_checked,
    common_dtype,
    constant_array,
    constant_of,
    dispatch,
    dtype_of,
    holds_tracer,
    implements,
    integer,
    is_number,
    is_weak,
    order_of,
    supported,
    wrap,
)
from qiln.trace.core.views import Derived, complex_part, standing_for
