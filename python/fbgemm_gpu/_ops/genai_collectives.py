"""The collectives' fake kernels."""

import torch
from torch import Tensor

from .register import register_fake

#: Of a buffer, as in FBGEMM.
BUFFER_ELEMENTS = 50 << 20


@register_fake("car_tensor")
def _buffer() -> Tensor:
    return torch.empty(BUFFER_ELEMENTS, dtype=torch.bfloat16, device="cuda")


@register_fake("car_ipc_handle")
def _handle(buffer: Tensor) -> Tensor:
    return torch.empty(64, dtype=torch.int8, device="cpu")


@register_fake("nccl_get_unique_id")
def _id() -> Tensor:
    return torch.empty(128, dtype=torch.int8, device="cpu")


# These write no argument either, so a compiler would drop them.
for _name in ("car_init", "nccl_comm_init_rank", "nccl_init", "nccl_one2many"):
    torch.fx.node.has_side_effect(getattr(torch.ops.fbgemm, _name).default)
