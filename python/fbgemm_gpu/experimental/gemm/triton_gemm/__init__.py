"""The functions that FBGEMM writes in Triton. Here they run on the same kernels as the operators."""
