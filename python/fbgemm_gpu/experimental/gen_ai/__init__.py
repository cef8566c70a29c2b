"""Operators for large language models. Importing `fbgemm_gpu` has registered them under `torch.ops.fbgemm`."""

open_source: bool = True
