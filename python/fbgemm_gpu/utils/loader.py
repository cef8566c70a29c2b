"""Loads a library of operators that may have one of two names."""

import torch

__all__ = ["load_torch_module", "load_torch_module_bc"]


def load_torch_module_bc(new_path: str, old_path: str) -> None:
    """Loads the first library, or else the second."""
    try:
        torch.ops.load_library(new_path)
    except OSError:
        torch.ops.load_library(old_path)


def load_torch_module(unified_path: str, cuda_path: str | None = None, hip_path: str | None = None) -> None:
    """Loads a library, or else its build for torch's kind of GPU, whose name by default ends in `_cuda` or `_hip`."""
    given, suffix = (hip_path, "hip") if torch.version.hip else (cuda_path, "cuda")
    load_torch_module_bc(unified_path, given or f"{unified_path}_{suffix}")
