"""What a class says of its fields, and what kind of thing a leaf is."""
