"""What the public functions share: pytrees of traced values, and spans of a trace's nodes."""

from qiln.api.core.dependence import may_depend_on
from qiln.api.core.pytrees import *
from qiln.api.core.registered import holds_registered, on_packed, packed, unpacked
from qiln.api.core.scoped import assigned, born_if_traced, setting
from qiln.api.core.spans import Span, marked, scratch_builder, splice, stand_in
