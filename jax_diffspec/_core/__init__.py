"""Declarations, and taking a tree apart by them."""
