"""Importing `mslk` has defined `torch.ops.mslk.f8f8bf16_conv`."""
