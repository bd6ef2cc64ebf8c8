"""`grad` and the other derivatives."""

from qiln.api.autodiff import checkpoint_policies
from qiln.api.autodiff.checkpoints import checkpoint, checkpoint_name
from qiln.api.autodiff.closures import closure_convert, custom_gradient
from qiln.api.autodiff.custom import custom_jvp, custom_vjp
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
from qiln.api.autodiff.linear import LinearMap
from qiln.api.autodiff.recorded_call import Recording
from qiln.api.autodiff.symbolic_zeros import (
    CustomVJPPrimal,
    SymbolicZero,
    custom_vjp_primal_tree_values,
    is_perturbed,
)
from qiln.api.autodiff.wrappers import Wrapper
