"""FBGEMM registers the operators `torch.ops.fbgemm.sll_*` when this is imported. Here `fbgemm_gpu` itself does."""
