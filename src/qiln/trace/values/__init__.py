"""Values whose type depends on the path taken."""

from qiln.trace.values import conversions, counters, mirror
from qiln.trace.values.aliases import (
    AliasPlan,
    Listed,
    first_owners,
    items_of,
    number_arguments,
    number_of,
    owned,
    set_number,
)
from qiln.trace.values.byte_order import show_byte_order
from qiln.trace.values.cells import Cell, Volatile, cell_contents
from qiln.trace.values.counters import add_to_item, is_increment
from qiln.trace.values.identity import PLAIN, components, identity, is_atomic, options_of, structure
from qiln.trace.values.item_types import ListPlan, cover, give_up, item_type_of, number_kinds
from qiln.trace.values.iterables import (
    ADAPTERS,
    Counted,
    Hint,
    Pulled,
    Range,
    count,
    counted,
    make_range,
)
from qiln.trace.values.journal import (
    DEAD,
    UNBOUND,
    Algebraic,
    Choice,
    Conflict,
    Journal,
    Maybe,
    Member,
    Objects,
    Place,
    Variable,
    born,
    narrowed,
    new_site,
    read,
    undo,
)
from qiln.trace.values.lifetimes import Lifetimes
from qiln.trace.values.lists import RunTimeList, made, make_run_time, repeated
from qiln.trace.values.mirror import Mirror, Watch, write
from qiln.trace.values.passive import is_graph, is_passive, is_passive_call, snapshot
from qiln.trace.values.plugins import (
    PLUGINS,
    PluginSpec,
    RunningPlugin,
    plugin_for,
    plugin_has_control,
    plugin_spec_of,
    running_plugin,
)
from qiln.trace.values.python_access import Python
from qiln.trace.values.python_objects import (
    BoundMethod,
    Object,
    Shareable,
    has_own_operators,
    holds_opaque,
    is_code,
    is_generated,
    is_known,
    is_opaque,
    parts_of,
)
from qiln.trace.values.recipes import (
    Apply,
    Call,
    Deferred,
    Invocation,
    Pick,
    Recipe,
    Recipes,
    Text,
    in_form,
    make,
    nothing,
    single,
    spelled,
)
from qiln.trace.values.shared_arrays import INPUTS, Memory, SharedArray, forbid
