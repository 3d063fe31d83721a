"""What the tests of stored files share."""

import json
import pathlib
import pickle
import sys
import unittest

import numpy as np

import jax_diffspec as jds

FOLDER = pathlib.Path(__file__).parent
needs_the_same_python = unittest.skipUnless(
    sys.version_info[:2] == (3, 11) and not np.__version__.startswith("1."),
    "cloudpickle stored bytecode, and private names of the NumPy 2 and the optax of that day",
)


def load(release, name):
    data = (FOLDER / release / name).read_bytes()
    return json.loads(data) if name.endswith(".json") else pickle.loads(data)


def frozen_and_free(tree):
    free = list(jds.split(tree)[0])
    return [path for path in jds.split(jds.unfreeze(tree))[0] if path not in free], free
