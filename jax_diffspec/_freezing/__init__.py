"""Making buffers constant: in a tree with `freeze`, and in a function with `stop_gradient`."""
