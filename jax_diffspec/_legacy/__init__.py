"""The module paths that released pickles name. A module that moves gets a row here, for good."""

import importlib
import sys
import types

# For each old module, where its names are now. A later module wins over an earlier one.
_MOVED = {
    "jax_diffspec": {
        # Format 1
        "checking": ["._rules.checking"],
        "explanation": ["._fitting.explanation"],
        "flatten": ["._classes.flatten"],
        "freezing": ["._freezing.freezing"],
        "jax_sparse": ["._integrations.jax_sparse"],
        "linear": [".ad"],
        "marks": ["._classes.marks"],
        "no_tangent": ["._classes.no_tangent", "._legacy.guard"],
        "optimizer": ["._fitting.optimizer"],
        "rules": ["._rules.custom"],
        "specs": ["._classes.specs"],
        "stopping": ["._freezing.stopping"],
        "updates": ["._fitting.updates", "._fitting.flat"],
        # Format 2
        "_core": [],
        "_core.declarations": ["._trees.declarations"],
        "_core.forms": ["._trees.forms", "._legacy.format2"],
        "_core.leaves": ["._trees.leaves"],
        "_core.own_flatten": ["._integrations.jax_sparse", "._legacy.format2"],
        "_core.parts": ["._trees.parts"],
        "_core.plan": ["._legacy.format2"],
        "_training": [],
        "_training.explanation": ["._fitting.explanation"],
        "_training.freezing": ["._freezing.freezing"],
        "_training.frozen_types": ["._freezing.frozen_types"],
        "_training.optimizer": ["._fitting.optimizer"],
        "_training.partitioning": ["._fitting.partitioning", "._legacy.format2"],
        "_training.stopping": ["._freezing.stopping"],
        "_training.transfer": ["._fitting.transfer"],
        "_training.updates": ["._fitting.updates", "._fitting.flat", "._legacy.format2"],
        # Formats 2 and 3
        "_classes.no_tangent": ["._classes.no_tangent", "._legacy.guard"],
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
