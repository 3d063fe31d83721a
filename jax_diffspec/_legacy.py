"""The module paths that released pickles name. A module that moves gets a row here, for good."""

import importlib
import sys

_MOVED = {
    "jax_diffspec": {
        "checking": "._rules.checking",
        "explanation": "._training.explanation",
        "flatten": "._classes.flatten",
        "freezing": "._training.freezing",
        "jax_sparse": "._integrations.jax_sparse",
        "linear": ".ad",
        "marks": "._classes.marks",
        "no_tangent": "._classes.no_tangent",
        "optimizer": "._training.optimizer",
        "rules": "._rules.custom",
        "specs": "._classes.specs",
        "stopping": "._training.stopping",
        "updates": "._training.updates",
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
