"""Tells an export from a compilation."""

import torch


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by the Dynamo of torch 2.11, torch's own would be true under `torch.compile` too."""
    return torch.compiler.is_exporting()
