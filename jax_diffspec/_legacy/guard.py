"""The node that a stored treedef of a gradient has around each structure buffer."""

import jax


class Guard:
    """It is never built: the buffer stands in its place."""


jax.tree_util.register_pytree_node(
    Guard, lambda _: ((), None), lambda _, buffers: next(iter(buffers))
)
