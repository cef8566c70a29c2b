"""Another name for `fbgemm_gpu.uvm`."""

from ...uvm import cudaMemAdvise, cudaMemoryAdvise, cudaMemPrefetchAsync

__all__ = ["cudaMemAdvise", "cudaMemPrefetchAsync", "cudaMemoryAdvise"]
