"""Programs import this for the operators' fake kernels, which importing `fbgemm_gpu` has registered."""
