"""Reading a tangent, a gradient or an update that the user gives."""
