"""The optimizer wrapper, and all that knows optax."""
