"""Declare which buffers of a pytree carry tangents, and differentiate only those."""

import sys

from . import _pickled, _stored, constraints, tree
from ._ad.check_grads import check_grads
from ._ad.custom_rules import custom_jvp, custom_vjp
from ._ad.stopping import nondifferentiable, stop_constants, stop_gradient
from ._declare.errors import DiffspecWarning
from ._declare.no_tangent import NoTangent
from ._declare.specs import Spec, TangentSpace
from ._free.apply_updates import apply_updates, zero_tangent
from ._free.explain import Explanation, explain
from ._free.partition import combine, log_jacobian, mask, partition
from ._free.ravel import ravel, split
from ._optax.transfer import transfer_state
from ._optax.wrapper import wrap_optimizer
from ._rows.rows import Rows
from ._tree.freeze import freeze, freeze_numpy, unfreeze
from .ad import grad, hessian, jacfwd, jacobian, jacrev, jvp, linearize, value_and_grad, vjp
from .registry import field, register, register_tangent_space, spec_of

__version__ = "0.6.0"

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

sys.meta_path.append(_stored.OldModules())
_pickled.name_after_their_modules(sys.modules[__name__], constraints, tree)


def __dir__() -> list[str]:
    return list(__all__)
