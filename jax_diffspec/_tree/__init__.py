"""Taking a tree apart into its buffers and the rest, and putting it back."""
