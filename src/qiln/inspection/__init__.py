"""The tools that draw, count, rewrite and export programs."""

from qiln.inspection.drawing import draw, draw_mpl, specs, specs_of
from qiln.inspection.exporting import FORMATS, export
from qiln.inspection.interpreter import Interpreter
from qiln.inspection.watching import Watched, watching
