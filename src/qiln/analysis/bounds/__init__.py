"""Range analysis: what is known of a program's integers, from loops, conditions and checks.

Only programs whose loops hold checks import this package.
"""

from qiln.analysis.bounds.conditions import Case
from qiln.analysis.bounds.inequalities import Inequalities, atoms_of
from qiln.analysis.bounds.projection import Projection, System
from qiln.analysis.bounds.values import Bounds, is_check
