"""Taking a tree apart into its buffers and the rest, and putting it back.

Start with `parts.py`, which does that, and `plans.py`, which says what is known of a tree.
"""
