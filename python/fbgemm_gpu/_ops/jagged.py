"""The fake kernels and gradients of the operators of fbgemm-jagged."""

from . import jagged_concat, jagged_matmul, jagged_padding, jagged_select, jagged_squares  # noqa: F401
