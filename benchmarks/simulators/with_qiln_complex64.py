from functools import partial

import numpy as np
from simulators import with_qiln

prepare = partial(with_qiln.prepare, c_dtype=np.complex64)
