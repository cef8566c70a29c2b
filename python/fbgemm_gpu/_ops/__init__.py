"""The shape functions and gradients of the operators, by module."""
