"""Taking a tree apart into its buffers and the rest, and putting it back.

Start with `parts.py`, which does that, and `plans.py`, which says what is known of a tree.
"""

from . import marked_classes, marked_containers

# The methods of marked containers make marked classes themselves.
marked_classes.CONTAINER_METHODS.update(marked_containers.METHODS)
