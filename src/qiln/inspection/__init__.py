"""Ways to see, rewrite and export what the compiler has. `qiln` itself exports all of these."""

from qiln.inspection.command import main
from qiln.inspection.drawing import draw, draw_mpl, specs
from qiln.inspection.exporting import export
from qiln.inspection.interpreter import Interpreter

__all__ = ["Interpreter", "draw", "draw_mpl", "export", "specs"]
