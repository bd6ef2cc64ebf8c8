"""How the tests get a function's MLIR."""

import qiln
from qiln.api.programs import capturing
from qiln.api.signature import Signature
from qiln.exporters.mlir import export_mlir, print_mlir
from qiln.trace import Options


def exported(f, *args):
    options = Options(standalone=True, exporting=True)
    return export_mlir(capturing(f, Signature(f, None, None, None), options)(*args))


def dumped(f, *args):
    return print_mlir(qiln.capture(f)(*args))
