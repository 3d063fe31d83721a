"""One call of a transform, and custom rules. The kernel ends here."""
