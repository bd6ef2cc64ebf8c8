import workloads

import qiln


def prepare(name):
    return qiln.jit(getattr(workloads, name))


def warm_up():
    qiln.jit(lambda x: x + 1)(workloads.rand(3))
