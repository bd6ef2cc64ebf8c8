"""The values that traced code holds besides numbers and arrays, and the places that hold them.

- Places and scopes: `journal.py`, `cells.py`, `identity.py`.
- Unions of objects: `unions.py`.
- Run-time lists: `lists.py`, `list_tables.py`, `item_types.py`, `list_aliases.py`.
- Python's objects: `python_objects.py`, `shared_arrays.py`, `conversions.py`, `recipes.py`.
"""

from qiln.trace.values import conversions
from qiln.trace.values.byte_order import show_byte_order
from qiln.trace.values.cells import Cell, Volatile, cell_contents
from qiln.trace.values.data_libraries import is_graph, is_passive, is_passive_call, snapshot
from qiln.trace.values.identity import PLAIN, components, identity, is_atomic, structure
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
    Conflict,
    Journal,
    Maybe,
    Member,
    Objects,
    Place,
    Variable,
    birth_of,
    born,
    narrowed,
    new_site,
    read,
    undo,
    without_dead,
)
from qiln.trace.values.list_aliases import (
    AliasPlan,
    Listed,
    first_owners,
    items_of,
    number_arguments,
    number_of,
    owned,
    set_number,
)
from qiln.trace.values.lists import RunTimeList, made, make_run_time, repeated
from qiln.trace.values.outside_writes import (
    add_to_item,
    is_increment,
    write,
    write_counter,
    write_counter_again,
)
from qiln.trace.values.plugins import (
    ARRAY_LIBRARIES,
    FRAMEWORKS,
    PLUGINS,
    Framework,
    PluginSpec,
    RunningPlugin,
    array_libraries,
    framework_of,
    is_tracked,
    library_for,
    plugin_for,
    plugin_has_control,
    plugin_hook,
    plugin_spec_of,
    running_plugin,
    tracking_framework,
)
from qiln.trace.values.python_access import Python
from qiln.trace.values.python_objects import (
    BoundMethod,
    Lifetimes,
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
    Literal,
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
from qiln.trace.values.unions import Choice, arrays_in, options_of
from qiln.trace.values.window_sizes import packed_index, position_from, window_numbers
