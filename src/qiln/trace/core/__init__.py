"""The state of a trace, and the stand-ins for numbers and arrays."""

from qiln.trace.core import faults
from qiln.trace.core.array_likes import (
    ForeignArray,
    converted,
    first_foreign,
    is_converted_by,
    is_numpys,
    of_same_library,
    offers_array,
    stands_for_array,
    without_foreign,
)
from qiln.trace.core.context import Trace, Upcalls, active, current
from qiln.trace.core.fallback_sites import WHOLE_FUNCTION, Fallback
from qiln.trace.core.faults import Suspects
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
    is_lazy,
    is_loaded,
    is_own,
    is_own_file,
    is_user_class,
    is_user_function,
    is_user_module,
    may_import_now,
    package_of,
    resolve,
)
from qiln.trace.core.limits import Limits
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
    CONTAINERS,
    PLACEHOLDER,
    VIEWS,
    bar_of_range,
    is_constant,
    is_freezable,
    is_holder,
    is_isolated,
    is_numerical,
    is_progress_bar,
    is_reporter,
    is_scipy_distribution,
    loaded_classes,
    only_reads,
    purity_of,
)
from qiln.trace.core.rules import (
    Function,
    Purity,
    Rule,
    Unsupported,
    call_checked,
    declare,
    dispatch,
    implements,
    native_form,
    once_imported,
    rule_for,
)
from qiln.trace.core.scopes import Memo, Scope
from qiln.trace.core.steps import Axes, Parameter, Source, Steps
from qiln.trace.core.storage import (
    CarriedArrays,
    LayoutPlan,
    Layouts,
    Link,
    Order,
    State,
    States,
    Storage,
    View,
    any_of,
    named_origin,
    needs_exact_views,
    needs_layouts,
    next_serial,
    refuse_views,
    respelled,
    settle,
)
from qiln.trace.core.tracers import (
    ATTRIBUTES,
    DTYPE_ADVICE,
    PYTHON_DTYPES,
    Array,
    Method,
    RunTime,
    Scalar,
    Tracer,
    as_operand,
    as_size,
    common_dtype,
    constant_array,
    constant_of,
    dtype_of,
    holds_tracer,
    integer,
    is_number,
    is_weak,
    order_of,
    supported,
    wrap,
)
from qiln.trace.core.views import Derived, complex_part, standing_for
