"""Programs as MLIR: the dump of any program, and the module that Catalyst runs.

Both are written by `regions.py`, op for op. An export is first rewritten, in qiln's own IR, until
it has only ops that Catalyst runs as qiln does. `catalyst_jobs.py` does that for circuits, and
`legalize.py` for the rest.
"""

from qiln.exporters.mlir.modules import export_mlir, print_mlir
