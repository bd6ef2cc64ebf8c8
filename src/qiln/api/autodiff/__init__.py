"""`grad` and the other derivatives."""

from qiln.api.autodiff.custom import checkpoint, custom_jvp, custom_vjp
from qiln.api.autodiff.derivatives import (
    grad,
    jvp,
    linear_transpose,
    linearize,
    stop_gradient,
    value_and_grad,
    vjp,
)
from qiln.api.autodiff.jacobians import hessian, jacfwd, jacrev
