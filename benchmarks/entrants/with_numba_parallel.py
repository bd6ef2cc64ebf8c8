from functools import partial

from entrants import with_numba

prepare = partial(with_numba.prepare, parallel=True)
warm_up = partial(with_numba.warm_up, parallel=True)
