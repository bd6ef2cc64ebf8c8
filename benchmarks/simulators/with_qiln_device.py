from functools import partial

from simulators import with_lightning

prepare = partial(with_lightning.prepare, name="qiln.qubit")
