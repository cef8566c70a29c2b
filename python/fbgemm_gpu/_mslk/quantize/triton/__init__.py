"""The quantizers that MSLK writes in Triton."""
