import qiln

jit = qiln.jit
