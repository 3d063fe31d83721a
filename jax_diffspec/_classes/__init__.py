"""What a declaration does to a class."""
