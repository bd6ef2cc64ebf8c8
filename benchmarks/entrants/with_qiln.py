import workloads

import qiln

jit, checkpoint = qiln.jit, qiln.checkpoint


def gradient(name, arguments):
    return qiln.grad(getattr(workloads, name))
