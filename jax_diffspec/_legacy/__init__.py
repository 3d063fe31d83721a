"""The module paths that released pickles name. A module that moves gets a row here, for good."""

import importlib
import sys
import types

# For each old module, where its names are now. A later module wins over an earlier one.
_MOVED = {
    "jax_diffspec": {
        # Format 1
        "checking": ["._transforms.checking"],
        "explanation": ["._training.explain"],
        "flatten": ["._core.flatten"],
        "freezing": ["._training.freeze"],
        "jax_sparse": ["._interop.jax_sparse"],
        "linear": [".ad"],
        "marks": ["._core.instance_marks"],
        "no_tangent": ["._core.no_tangent", "._legacy.guard"],
        "optimizer": ["._training.wrapper"],
        "rules": ["._transforms.custom"],
        "specs": ["._core.specs"],
        "stopping": ["._transforms.stopping"],
        "updates": ["._training.apply", "._training.ravel"],
        # Format 2
        "_core": [],
        "_core.declarations": ["._core.declaring"],
        "_core.forms": ["._core.node_forms", "._legacy.format2"],
        "_core.leaves": ["._core.kinds"],
        "_core.own_flatten": ["._interop.jax_sparse", "._legacy.format2"],
        "_core.parts": ["._core.trees"],
        "_core.plan": ["._legacy.format2"],
        "_training": [],
        "_training.explanation": ["._training.explain"],
        "_training.freezing": ["._training.freeze"],
        "_training.frozen_types": ["._core.marks"],
        "_training.optimizer": ["._training.wrapper"],
        "_training.partitioning": ["._training.partition", "._legacy.format2"],
        "_training.stopping": ["._transforms.stopping"],
        "_training.transfer": ["._training.refit"],
        "_training.updates": ["._training.apply", "._training.ravel", "._legacy.format2"],
        # Formats 2 and 3
        "_classes": [],
        "_trees": [],
        "_freezing": [],
        "_fitting": [],
        "_rules": [],
        "_integrations": [],
        "_classes.attributes": ["._core.attributes"],
        "_classes.cached": ["._core.cached"],
        "_classes.checks": ["._core.class_checks"],
        "_classes.errors": ["._core.errors"],
        "_classes.flatten": ["._core.flatten"],
        "_classes.marks": ["._core.instance_marks"],
        "_classes.roles": ["._core.roles"],
        "_classes.specs": ["._core.specs"],
        "_trees.carrier": ["._transforms.carrier"],
        "_trees.declarations": ["._core.declaring"],
        "_trees.forms": ["._core.node_forms"],
        "_trees.free_tree": ["._training.free_tree"],
        "_trees.leaves": ["._core.kinds"],
        "_trees.liveness": ["._transforms.liveness"],
        "_trees.node_kinds": ["._core.node_kinds"],
        "_trees.own_flatten": ["._core.fields"],
        "_trees.parts": ["._core.trees"],
        "_trees.plan": ["._core.plans"],
        "_trees.refusals": ["._core.refusals"],
        "_trees.scan": ["._core.scan"],
        "_freezing.freezing": ["._training.freeze"],
        "_freezing.frozen_types": ["._core.marks"],
        "_freezing.marking": ["._training.marking"],
        "_freezing.stopping": ["._transforms.stopping"],
        "_fitting.assigning": ["._training.assigning"],
        "_fitting.coordinates": ["._training.coordinates"],
        "_fitting.explanation": ["._training.explain"],
        "_fitting.flat": ["._training.ravel"],
        "_fitting.gradient_shapes": ["._training.gradient_shapes"],
        "_fitting.optimizer": ["._training.wrapper"],
        "_fitting.partitioning": ["._training.partition"],
        "_fitting.position": ["._training.position"],
        "_fitting.rest": ["._training.rest"],
        "_fitting.state": ["._training.state"],
        "_fitting.transfer": ["._training.refit"],
        "_fitting.unravel": ["._training.unravel"],
        "_fitting.updates": ["._training.apply"],
        "_rules.checking": ["._transforms.checking"],
        "_rules.custom": ["._transforms.custom"],
        "_rules.dropped": ["._transforms.dropped"],
        "_rules.invocation": ["._transforms.invocation"],
        "_rules.matching": ["._transforms.matching"],
        "_rules.passing": ["._transforms.passing"],
        "_integrations.equinox": ["._interop.equinox"],
        "_integrations.flax_serialization": ["._interop.flax_serialization"],
        "_integrations.jax_sparse": ["._interop.jax_sparse"],
        "_integrations.nnx": ["._interop.nnx"],
        "_integrations.nnx_changes": ["._interop.nnx_changes"],
        "_integrations.numpyro": ["._interop.numpyro"],
        "_integrations.optax": ["._interop.optax"],
        "_classes.no_tangent": ["._core.no_tangent", "._legacy.guard"],
    },
    "jax_diffspec.sparse": {
        "linalg": ["._solve.implicit"],
        "matrix": ["._matrix"],
        "superlu": ["._solve.superlu"],
    },
}


def keep_old_paths(package: str) -> None:
    for old, homes in _MOVED[package].items():
        name = f"{package}.{old}"
        module = sys.modules.setdefault(name, types.ModuleType(name))
        for home in homes:
            names = vars(importlib.import_module(home, package))
            vars(module).update({x: y for x, y in names.items() if not x.startswith("__")})
