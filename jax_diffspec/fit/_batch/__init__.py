"""`least_squares_batch`: many fits in one compiled loop, with `least_squares` for the hard ones."""
