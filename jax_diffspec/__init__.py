"""Declare which buffers of a pytree carry tangents, and differentiate only those."""

from . import _legacy, constraints, tree
from ._classes.errors import DiffspecWarning
from ._classes.no_tangent import NoTangent
from ._classes.specs import Spec, TangentSpace
from ._fitting.explanation import Explanation, explain
from ._fitting.flat import ravel, split
from ._fitting.optimizer import wrap_optimizer
from ._fitting.partitioning import combine, log_jacobian, mask, partition
from ._fitting.transfer import transfer_state
from ._fitting.updates import apply_updates, zero_tangent
from ._freezing.freezing import freeze, freeze_numpy, unfreeze
from ._freezing.stopping import nondifferentiable, stop_constants, stop_gradient
from ._integrations.equinox import EquinoxLayers
from ._integrations.jax_sparse import JaxSparse
from ._integrations.nnx import NnxObjects
from ._rules.checking import check_grads
from ._rules.custom import custom_jvp, custom_vjp
from ._spaces.space import TangentSpaces
from ._trees.node_kinds import NODE_KINDS
from .ad import grad, hessian, jacfwd, jacobian, jacrev, jvp, linearize, value_and_grad, vjp
from .registry import field, register, register_tangent_space, spec_of

__version__ = "0.4.0"

__all__ = [
    "DiffspecWarning",
    "Explanation",
    "NoTangent",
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

NODE_KINDS.extend([TangentSpaces(), JaxSparse(), EquinoxLayers(), NnxObjects()])
_legacy.keep_old_paths(__name__)


def __dir__() -> list[str]:
    return list(__all__)
