"""Gradients that hold only the rows of a table that were read, and computing on those rows."""
