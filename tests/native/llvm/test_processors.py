"""Code for processors other than this one."""

import pytest
from kernels import SUITE
from llvmlite import binding

import qiln
from qiln.ir import COMPLEX128, FLOAT64
from qiln.native.cpu import loader
from qiln.native.cpu.emit import emit
from qiln.native.llvm import tiles, vector_math
from qiln.optimize.pipeline import optimize
from qiln.simulators.statevector.native import build


def assemble(*texts):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    machine = binding.Target.from_triple(triple).create_target_machine(opt=1, reloc="pic")
    for text in texts:
        module = binding.parse_assembly(text, binding.create_context())
        module.triple = triple
        module.verify()
        code = machine.emit_object(module)
        assert code[:4] == b"\x7fELF" and int.from_bytes(code[18:20], "little") == 183


@pytest.mark.parametrize("name", ["attention_block", "mandelbrot", "newton_fractal", "dijkstra"])
def test_programs_assemble_for_aarch64(name):
    kernel = SUITE[name]
    program = optimize(qiln.capture(kernel.function)(*kernel.arguments(8)))
    assemble(*(source.text for source in emit(program, 16).sources()))


def test_the_libraries_assemble_for_aarch64():
    assemble(
        loader.runtime_source().text,
        build.source(COMPLEX128, 16).text,
        *(vector_math.library(f"qiln.math.{name}.float64.4") for name in vector_math.FUNCTIONS),
        tiles.library(tiles.symbol(FLOAT64, 4)),
    )
