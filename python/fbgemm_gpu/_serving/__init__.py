"""The parts of `fbgemm_gpu.serving`."""
