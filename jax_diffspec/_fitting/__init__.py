"""What comes after a gradient: updates, optimizers and other people's solvers."""
