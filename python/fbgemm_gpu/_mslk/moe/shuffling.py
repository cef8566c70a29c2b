"""Regrouping tokens."""

from fbgemm_gpu.experimental.gen_ai.moe import combine_shuffling, split_shuffling

__all__ = ["combine_shuffling", "split_shuffling"]
