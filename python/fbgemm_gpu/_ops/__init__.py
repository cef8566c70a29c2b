"""The fake kernels and gradients of the operators, by module."""
