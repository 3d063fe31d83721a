"""Differentiating trees with JAX's own transforms, and custom rules for functions of trees.

Start with `call.py`, which is all that a `grad` needs. This folder, `_declare`, `_jax_tools` and
`_tree` form the kernel of the package: they import none of its features, such as constraints, rows
or optax.
"""
