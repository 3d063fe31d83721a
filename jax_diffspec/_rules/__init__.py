"""Custom derivative rules, and checking them."""
