"""The mechanism: scan a tree, give each leaf its role, take it apart, and put it back."""
