"""The selector language of `wrt=`, `freeze` and `mask`."""
