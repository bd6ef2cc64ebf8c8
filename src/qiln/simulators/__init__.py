"""What runs circuits. Each simulator has a folder, and provides what `interface.py` asks for."""

from qiln.simulators import gate_queue
from qiln.simulators.gate_queue import CODES, DENSE, INVERSE, LIST_SHIFT, PAULI, GateQueue
from qiln.simulators.interface import Simulator, State
