"""The inference module, in layers: its tables, their pruning, and the lookup."""
