import numpy as np
import workloads

import qiln

jit, checkpoint = qiln.jit, qiln.checkpoint


def gradient(name, arguments):
    return qiln.grad(getattr(workloads, name))


def program(entry, arguments):
    function = qiln.jit(entry.function)
    function.compile(*arguments)
    return function


def gradient_of(kernel, position, arguments):
    from programs.gradients import loss_of  # Not at the top, where start-up would pay for it.

    function = qiln.grad(loss_of(kernel, np.asarray), position)
    function.compile(*arguments)
    return function
