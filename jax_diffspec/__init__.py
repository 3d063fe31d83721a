"""Declare which buffers of a pytree carry tangents, and differentiate only those."""

from . import tree
from .ad import grad, hessian, jacfwd, jacobian, jacrev, value_and_grad
from .checking import check_grads
from .explanation import Explanation, explain
from .freezing import freeze, freeze_numpy, unfreeze
from .linear import jvp, linearize, vjp
from .no_tangent import NoTangent
from .optimizer import wrap_optimizer
from .registry import register, register_tangent_space, spec_of
from .rules import custom_jvp, custom_vjp
from .specs import Spec, TangentSpace
from .stopping import nondifferentiable, stop_constants, stop_gradient
from .updates import apply_updates, ravel, split, zero_tangent

__all__ = [
    "Explanation",
    "NoTangent",
    "Spec",
    "TangentSpace",
    "apply_updates",
    "check_grads",
    "custom_jvp",
    "custom_vjp",
    "explain",
    "freeze",
    "freeze_numpy",
    "grad",
    "hessian",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jvp",
    "linearize",
    "nondifferentiable",
    "ravel",
    "register",
    "register_tangent_space",
    "spec_of",
    "split",
    "stop_constants",
    "stop_gradient",
    "tree",
    "unfreeze",
    "value_and_grad",
    "vjp",
    "wrap_optimizer",
    "zero_tangent",
]
