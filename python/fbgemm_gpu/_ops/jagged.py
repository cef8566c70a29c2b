"""The fake kernels and gradients of the operators of fbgemm-jagged."""

from . import jagged_matmul, jagged_padding, jagged_select  # noqa: F401
