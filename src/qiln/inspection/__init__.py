"""The tools that draw, count, rewrite and export programs."""

from qiln.inspection.drawing import draw, draw_mpl, specs
from qiln.inspection.exporting import FORMATS, export
from qiln.inspection.interpreter import Interpreter
