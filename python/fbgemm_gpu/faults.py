"""When bad data on a GPU is reported. FBGEMM_GPU has no such module.

A GPU kernel cannot raise. It reads bad indices and offsets as repaired and records them, and a later operator on
that GPU raises the error or prints the warning. The CPU always reports at once.
"""

import torch

from . import _native

__all__ = ["check", "set_strict"]


def check(device: torch.device | str | int | None = None) -> None:
    """Wait for a GPU's current stream, and report what its kernels have met. The default is the current GPU."""
    if device is None and not torch.cuda.is_initialized():
        return
    device = torch.device("cuda" if device is None else device)
    if device.type == "cuda":
        _native.check(torch.cuda.current_device() if device.index is None else device.index)


def set_strict(strict: bool) -> None:
    """Make every GPU operator wait and report its own bad data. That is slower, and cannot be captured in a graph."""
    _native.set_strict(strict)
