"""Loop nests as statements on arrays, and the dependences between their iterations.

It works on fused programs before bufferization. Only programs that have such nests import it.
"""

from qiln.analysis.nests.distances import (
    Dependence,
    Distance,
    Meeting,
    carries_dependence,
    conflicts,
    dependences,
    is_independent,
    may_interchange,
)
from qiln.analysis.nests.inequalities import bounds, implies, is_satisfiable
from qiln.analysis.nests.reader import read_nest
from qiln.analysis.nests.statements import (
    For,
    Item,
    Nest,
    Reference,
    Statement,
    Storage,
    load,
    references,
    statements,
)
