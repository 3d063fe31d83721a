"""`least_squares_batch`: many fits at once, with a compiled loop in the place of SciPy."""
