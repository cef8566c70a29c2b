"""What `import hstu` gives where no package of that name is installed. `_fbgemm_rs_guard.py` finds it."""

from fbgemm_gpu.experimental.hstu import cuda_hstu_attn_varlen, hstu_attn_qkvpacked_func, hstu_attn_varlen_func

__all__ = ["cuda_hstu_attn_varlen", "hstu_attn_qkvpacked_func", "hstu_attn_varlen_func"]
