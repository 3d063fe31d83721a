"""Tools for plain JAX that features share. They know nothing of declarations."""
