"""Loops that call into Python in each iteration."""

import collections
import logging
import random
import types

import numpy as np

recent, draws, generator = collections.deque(maxlen=1), random.Random(0), np.random.default_rng(0)
log, state = logging.Logger("quiet", logging.ERROR), types.SimpleNamespace(steps=0)


def append_to_a_deque(x):
    for value in x:
        recent.append(value)


def draw_in_python(x):
    for i in range(len(x)):
        x[i] = draws.gauss(0, 1)


def draw_in_numpy(x):
    for i in range(len(x)):
        x[i] = generator.gamma(2.0)


def log_and_count(x):
    for i in range(len(x)):
        state.steps += 1
        log.debug("step %d", i)


LOOPS = {f.__name__: f for f in (append_to_a_deque, draw_in_python, draw_in_numpy, log_and_count)}
