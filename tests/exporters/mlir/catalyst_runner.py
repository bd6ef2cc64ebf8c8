"""Runs exported modules on Catalyst. It runs in Catalyst's environment, which has no qiln.

It reads a pickled list of `(text, calls)`, and appends to the output a list of outcomes for each.
A module without calls is only parsed, and may hold ops of unknown dialects.
"""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import catalyst
import jax.numpy as jnp
import numpy as np

DTYPES = {"i1": bool, "complex<f32>": np.complex64, "complex<f64>": np.complex128}
DTYPES |= {f"{kind[0]}{n}": f"{kind}{n}" for kind in ("int", "float") for n in (8, 16, 32, 64)}


def parse(text):
    tool = Path(sys.executable).with_name("catalyst")
    options = "--tool=opt", "--catalyst-pipeline=p(symbol-dce)"
    # The tool ignores --allow-unregistered-dialect, but its test dialect takes unknown ops.
    text = re.sub(r'"qiln\.(\w+)"\(', r'"test.qiln_\1"(', text)
    done = subprocess.run([tool, *options, "-"], input=text, capture_output=True, text=True)
    return done.stderr[:2000] if done.returncode else None


def run(text, calls):
    name, results = re.search(r"public @jit_(\w+)\(.*\) -> \((.*)\) attributes", text).groups()
    types = re.findall(r"tensor<((?:[\d?]+x)*)(\S+)>", results)

    def stub(*args):
        return [jnp.zeros((1,) * axes.count("x"), DTYPES[element]) for axes, element in types]

    stub.__name__ = name
    compiled, outcomes = catalyst.qjit(stub, seed=1), []
    catalyst.debug.replace_ir(compiled, "mlir", text)
    for args in calls:
        try:
            # Past `qjit`'s own call, which would compile again for each new shape.
            if not outcomes:
                compiled.jit_compile(args)
            outcomes.append([np.array(result) for result in compiled.run(args, {})])
        except Exception as error:
            outcomes.append(f"{type(error).__name__}: {str(error)[:2000]}")
    return outcomes


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    with target.open("wb", buffering=0) as file:
        for text, calls in pickle.loads(source.read_bytes()):
            pickle.dump(run(text, calls) if calls else parse(text), file)
