"""Ways to see, rewrite and export what the compiler has. `qiln` itself exports all of these."""

from qiln.inspection.exporting import export
from qiln.inspection.interpreter import Interpreter
from qiln.inspection.views import draw, draw_mpl, specs

__all__ = ["Interpreter", "draw", "draw_mpl", "export", "specs"]
