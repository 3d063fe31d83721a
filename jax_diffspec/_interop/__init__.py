"""One module for each outside library. None imports its library before it is in use."""
