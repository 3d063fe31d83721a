"""The one mechanism: give each leaf its role, take a tree apart, and put it back."""
