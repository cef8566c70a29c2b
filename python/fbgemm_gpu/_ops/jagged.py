"""The fake kernels and gradients of the operators of fbgemm-jagged."""

from . import jagged_padding, jagged_products, jagged_select  # noqa: F401
