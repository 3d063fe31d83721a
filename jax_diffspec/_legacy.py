"""The module paths that released pickles name. A module that moves gets a row here, for good."""

import importlib
import sys

_MOVED = {
    "jax_diffspec": {
        "_core": "._trees",
        "_core.declarations": "._trees.declarations",
        "_core.forms": "._trees.forms",
        "_core.leaves": "._trees.leaves",
        "_core.own_flatten": "._trees.own_flatten",
        "_core.parts": "._trees.parts",
        "_core.plan": "._trees.plan",
        "_training": "._fitting",
        "_training.explanation": "._fitting.explanation",
        "_training.freezing": "._freezing.freezing",
        "_training.frozen_types": "._freezing.frozen_types",
        "_training.optimizer": "._fitting.optimizer",
        "_training.partitioning": "._fitting.partitioning",
        "_training.stopping": "._freezing.stopping",
        "_training.transfer": "._fitting.transfer",
        "_training.updates": "._fitting.updates",
        "checking": "._rules.checking",
        "explanation": "._fitting.explanation",
        "flatten": "._classes.flatten",
        "freezing": "._freezing.freezing",
        "jax_sparse": "._integrations.jax_sparse",
        "linear": ".ad",
        "marks": "._classes.marks",
        "no_tangent": "._classes.no_tangent",
        "optimizer": "._fitting.optimizer",
        "rules": "._rules.custom",
        "specs": "._classes.specs",
        "stopping": "._freezing.stopping",
        "updates": "._fitting.updates",
    },
    "jax_diffspec.sparse": {
        "linalg": "._solve.implicit",
        "matrix": "._matrix",
        "superlu": "._solve.superlu",
    },
}


def keep_old_paths(package: str) -> None:
    for old, new in _MOVED[package].items():
        sys.modules[f"{package}.{old}"] = importlib.import_module(new, package)
