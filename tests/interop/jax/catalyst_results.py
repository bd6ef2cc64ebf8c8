"""Runs in Catalyst's environment, and pickles the leaves of each program's result to a file."""

import pickle
import sys
from pathlib import Path

import catalyst
import jax
import numpy as np
from hybrid_programs import PROGRAMS

results = {}
for name, build in PROGRAMS.items():
    print(name, file=sys.stderr)  # The last name is that of the program that failed.
    function, arguments = build(catalyst)
    results[name] = [np.asarray(leaf) for leaf in jax.tree.leaves(function(*arguments))]
Path(sys.argv[1]).write_bytes(pickle.dumps(results))
