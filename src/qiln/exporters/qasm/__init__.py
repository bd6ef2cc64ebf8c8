"""Programs as OpenQASM 3."""

from qiln.exporters.qasm.qasm_writer import export_qasm
