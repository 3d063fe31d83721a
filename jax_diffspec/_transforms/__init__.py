"""One call of `grad`, `jvp` or a Jacobian."""
