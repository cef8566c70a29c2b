"""The shape functions and gradients of the operators of fbgemm-metrics."""
