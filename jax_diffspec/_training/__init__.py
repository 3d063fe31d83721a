"""What comes after a gradient, and choosing what trains."""
