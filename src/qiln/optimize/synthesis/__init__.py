"""Gates as sequences of other gates. It is loaded only for programs that need it."""

from qiln.optimize.synthesis import sequences
from qiln.optimize.synthesis.decompose import decompose
from qiln.optimize.synthesis.sequences import Instruction
