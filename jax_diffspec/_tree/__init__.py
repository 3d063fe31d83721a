"""Taking a tree apart into its buffers and the rest, and putting it back.

Start with `parts.py`, which does that, and `plans.py`, which says what is known of a tree.
"""

from . import marked_containers, marks

# The methods of marked containers make marked classes themselves, so `marks` cannot import them.
marks.CONTAINER_METHODS.update(marked_containers.METHODS)
