"""The language of the runtime library and the simulator. It loads only when the cache is cold."""

from qiln.native.language.compiler import Dialect, translate
from qiln.native.language.inference import LanguageError
from qiln.native.language.primitives import *
