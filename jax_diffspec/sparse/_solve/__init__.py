"""Linear solves with a sparse matrix."""
