"""Tools for plain JAX that the other layers share. They know nothing of declarations."""
