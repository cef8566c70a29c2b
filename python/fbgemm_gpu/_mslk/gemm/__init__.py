"""Importing `mslk` has defined the GEMMs in `torch.ops.mslk`."""
