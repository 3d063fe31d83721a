"""Gradients by rows, and the optimizer step that takes them."""
