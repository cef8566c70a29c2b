"""Importing `mslk` has defined the quantizers in `torch.ops.mslk`."""
