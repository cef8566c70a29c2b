"""MX4 quantization."""

from ..utils import TorchLibraryFragment
from .quantize_ops import dequantize_mx, quantize_mx

__all__ = ["TorchLibraryFragment", "dequantize_mx", "quantize_mx"]
