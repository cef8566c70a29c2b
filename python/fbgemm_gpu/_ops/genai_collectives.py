"""The collectives' shape functions, and the operators that set them up, which work on torch's current GPU."""

import torch
from torch import Tensor

from .. import _host_memory, _native
from .register import explicit, shapes

#: Of a buffer, as in FBGEMM.
BUFFER_ELEMENTS = 50 << 20


def _current_gpu(operator: str) -> int:
    if not torch.cuda.is_available():
        raise RuntimeError(f"{operator}: this needs a GPU, and torch has none")
    return torch.cuda.current_device()


@explicit("() -> Tensor")
def car_tensor() -> Tensor:
    ordinal = _current_gpu("car_tensor")
    memory = _native.PeerMemory(ordinal, BUFFER_ELEMENTS * torch.bfloat16.itemsize)
    return _host_memory.tensor_on(memory, torch.bfloat16, torch.device("cuda", ordinal))


@explicit("() -> Tensor")
def nccl_get_unique_id() -> Tensor:
    _current_gpu("nccl_get_unique_id")
    return torch.frombuffer(bytearray(_native.nccl_unique_id()), dtype=torch.int8).clone()


@explicit("(int rank, int world_size, str rendevouz, int comm_idx=0) -> ()")
def nccl_init(rank: int, world_size: int, rendevouz: str, comm_idx: int = 0) -> None:
    _native.nccl_join(_current_gpu("nccl_init"), comm_idx, rendevouz, rank, world_size)


@explicit("(int world_size, int rank, Tensor id_, int comm_idx=0) -> ()")
def nccl_comm_init_rank(world_size: int, rank: int, id_: Tensor, comm_idx: int = 0) -> None:
    if not isinstance(id_, Tensor) or id_.dtype not in (torch.int8, torch.uint8) or id_.shape != (128,):
        found = f"{id_.dtype}{list(id_.shape)}" if isinstance(id_, Tensor) else id_
        raise RuntimeError(f"nccl_comm_init_rank: `id_` must be the 128 bytes of nccl_get_unique_id, but is {found}")
    ordinal = _current_gpu("nccl_comm_init_rank")
    _native.nccl_join(ordinal, comm_idx, bytes(id_.view(torch.uint8).tolist()), rank, world_size)


@shapes("car_tensor")
def _buffer() -> Tensor:
    return torch.empty(BUFFER_ELEMENTS, dtype=torch.bfloat16, device="cuda")


@shapes("car_ipc_handle")
def _handle(buffer: Tensor) -> Tensor:
    return torch.empty(64, dtype=torch.int8, device="cpu")


@shapes("nccl_get_unique_id")
def _id() -> Tensor:
    return torch.empty(128, dtype=torch.int8, device="cpu")


@shapes("nccl_comm_init_rank", "nccl_init")
def _nothing(*arguments: object) -> None:
    return None


# These write no argument either, so a compiler would drop them.
for _name in ("car_init", "nccl_comm_init_rank", "nccl_init", "nccl_one2many"):
    torch.fx.node.has_side_effect(getattr(torch.ops.fbgemm, _name).default)
