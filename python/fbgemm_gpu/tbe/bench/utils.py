"""Sets up the tensors of a benchmark."""

from typing import Any

import torch
from torch import Tensor

from ...split_embedding_configs import SparseType
from ..utils import _draws

__all__ = [
    "check_oom",
    "fill_random_scale_bias",
    "generate_batch_size_per_feature_per_rank",
    "generate_merged_output_and_offsets",
]

#: The least scale of each integer type. The greatest is ten times that.
_SCALES = {SparseType.INT8: 0.001, SparseType.INT4: 0.01, SparseType.INT2: 0.1}
#: The batch size and the dim of each other module that shares an output.
_OTHER_BATCH, _OTHER_DIM = 32_000, 512


def fill_random_scale_bias(emb: Any, T: int, weights_precision: SparseType) -> None:
    """Draws the scales and biases of an inference module's first `T` tables."""
    for _, header in emb.split_embedding_weights()[:T]:
        if header is not None:
            least = _SCALES[weights_precision]
            scales = torch.empty(len(header)).uniform_(least, 10 * least)
            biases = torch.empty(len(header)).normal_(-2, 2)
            header.copy_(torch.stack([scales, biases], dim=1).half().view(torch.uint8))


def check_oom(data_size: int) -> tuple[bool, str]:
    """Whether so many bytes exceed the GPU's free memory, and if so a sentence that says it."""
    free, total = torch.cuda.mem_get_info()
    if data_size <= free:
        return False, ""
    return True, f"{data_size / 2**30:.2f} GiB are needed, but {free / 2**30:.2f} of {total / 2**30:.2f} are free"


def generate_batch_size_per_feature_per_rank(Bs: list[int], num_ranks: int) -> list[list[int]]:
    """Divides each batch size evenly among the ranks. The last takes the remainder too."""
    return [[B // num_ranks] * (num_ranks - 1) + [B // num_ranks + B % num_ranks] for B in Bs]


def generate_merged_output_and_offsets(
    Ds: list[int],
    Bs: list[int],
    output_dtype: torch.dtype,
    device: torch.device,
    num_ranks: int = 2,
    num_tbe_ops: int = 2,
) -> tuple[list[list[int]], Tensor, Tensor]:
    """The batch sizes, `vbe_output` and `vbe_output_offsets` for the first of several modules that share an output."""
    others = num_tbe_ops - 1
    sizes = generate_batch_size_per_feature_per_rank([*Bs, *[_OTHER_BATCH] * others], num_ranks)
    elements = torch.tensor(sizes).t() * torch.tensor([*Ds, *[_OTHER_DIM] * others])
    starts = _draws.offsets([elements.flatten()])
    output = torch.empty(int(starts[-1]), dtype=output_dtype, device=device)
    return sizes[: len(Bs)], output, starts[:-1].view(num_ranks, -1)[:, : len(Bs)].contiguous().to(device)
