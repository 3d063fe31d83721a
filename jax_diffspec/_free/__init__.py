"""The free coordinates of a whole tree: ties, `partition` and `ravel`."""
