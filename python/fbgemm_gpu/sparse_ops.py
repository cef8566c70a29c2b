"""The shape functions of `torch.ops.fbgemm`, for tracing and for the meta device."""

import torch

from . import _operators  # noqa: F401


@torch.library.register_fake("fbgemm::bounds_check_indices")
def _bounds_check_indices(*args: object, **kwargs: object) -> None:
    return None
