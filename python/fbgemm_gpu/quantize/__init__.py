"""MX4 quantization."""

from .quantize_ops import dequantize_mx, quantize_mx

__all__ = ["dequantize_mx", "quantize_mx"]
