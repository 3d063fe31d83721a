"""What comes after a gradient: freezing, updates, optimizers and solvers."""
