"""The tools that draw, count, rewrite and export programs, and the `qiln` command."""

from qiln.inspection.command import main
from qiln.inspection.drawing import draw, draw_mpl, specs
from qiln.inspection.exporting import export
from qiln.inspection.interpreter import Interpreter
