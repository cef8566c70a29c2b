"""Operators for large language models. Importing `fbgemm_gpu` has registered them under `torch.ops.fbgemm`."""

__all__ = ["open_source"]

open_source: bool = True
