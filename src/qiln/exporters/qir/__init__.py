"""Programs as QIR."""

from qiln.exporters.qir.qir_writer import export_qir
