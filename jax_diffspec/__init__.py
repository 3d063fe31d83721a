"""Declare which buffers of a pytree carry tangents, and differentiate only those."""

from . import _stored, constraints, tree
from ._core.errors import DiffspecWarning
from ._core.no_tangent import NoTangent
from ._core.specs import Spec, TangentSpace
from ._rows.rows import Rows
from ._training.apply import apply_updates, zero_tangent
from ._training.explain import Explanation, explain
from ._training.freeze import freeze, freeze_numpy, unfreeze
from ._training.partition import combine, log_jacobian, mask, partition
from ._training.ravel import ravel, split
from ._training.refit import transfer_state
from ._training.wrapper import wrap_optimizer
from ._transforms.checking import check_grads
from ._transforms.custom import custom_jvp, custom_vjp
from ._transforms.stopping import nondifferentiable, stop_constants, stop_gradient
from .ad import grad, hessian, jacfwd, jacobian, jacrev, jvp, linearize, value_and_grad, vjp
from .registry import field, register, register_tangent_space, spec_of

__version__ = "0.5.0"

__all__ = [
    "DiffspecWarning",
    "Explanation",
    "NoTangent",
    "Rows",
    "Spec",
    "TangentSpace",
    "apply_updates",
    "check_grads",
    "combine",
    "constraints",
    "custom_jvp",
    "custom_vjp",
    "explain",
    "field",
    "freeze",
    "freeze_numpy",
    "grad",
    "hessian",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jvp",
    "linearize",
    "log_jacobian",
    "mask",
    "nondifferentiable",
    "partition",
    "ravel",
    "register",
    "register_tangent_space",
    "spec_of",
    "split",
    "stop_constants",
    "stop_gradient",
    "transfer_state",
    "tree",
    "unfreeze",
    "value_and_grad",
    "vjp",
    "wrap_optimizer",
    "zero_tangent",
]

_stored.provide_old_modules()


def __dir__() -> list[str]:
    return list(__all__)
