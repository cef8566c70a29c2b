"""Describes a batch whose size differs by feature and rank. The modules themselves need only the sizes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling as is_torchdynamo_compiling  # noqa: F401 (programs import it from here)

from .split_embedding_configs import sparse_type_int_to_dtype
from .split_table_batched_embeddings_ops_common import PoolingMode

__all__ = ["VBEMetadata", "check_allocated_vbe_output", "generate_vbe_metadata"]


class VBEMetadata(NamedTuple):
    """The prefix sums and maxima of variable batch sizes. With equal sizes the tensors are None, and the numbers -1."""

    #: Where each feature's bags start.
    B_offsets: Tensor | None
    #: Where the output of each rank and feature starts.
    output_offsets_feature_rank: Tensor | None
    #: For each feature, where each rank's bags start among its own.
    B_offsets_rank_per_feature: Tensor | None
    max_B_feature_rank: int = -1
    max_B: int = -1
    output_size: int = -1
    vbe_output: Tensor | None = None
    vbe_output_offsets: Tensor | None = None


def _starts(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(-1), (1, 0))


def generate_vbe_metadata(
    offsets: Tensor,
    batch_size_per_feature_per_rank: list[list[int]] | None,
    pooling_mode: PoolingMode,
    feature_dims_cpu: Tensor,
    device: torch.device,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> VBEMetadata:
    """Works the description out on the host, and puts its tensors on `device`."""
    if batch_size_per_feature_per_rank is None:
        return VBEMetadata(None, None, None)
    if pooling_mode == PoolingMode.NONE:
        raise ValueError("`batch_size_per_feature_per_rank` needs a `pooling_mode` other than NONE")
    sizes = torch.tensor(batch_size_per_feature_per_rank, dtype=torch.int64, device="cpu")
    if sizes.shape[0] != feature_dims_cpu.numel():
        raise ValueError(
            f"`batch_size_per_feature_per_rank` must have {feature_dims_cpu.numel()} lists, but has {sizes.shape[0]}"
        )
    of_features = sizes.sum(1)
    output_starts = _starts((sizes.t() * feature_dims_cpu.view(-1)).flatten())
    return VBEMetadata(
        B_offsets=_starts(of_features).to(device, torch.int32, non_blocking=True),
        output_offsets_feature_rank=output_starts.to(device, non_blocking=True),
        B_offsets_rank_per_feature=_starts(sizes).to(device, torch.int32, non_blocking=True),
        max_B_feature_rank=int(sizes.max()),
        max_B=int(of_features.max()),
        output_size=int(output_starts[-1]),
        vbe_output=vbe_output,
        vbe_output_offsets=vbe_output_offsets,
    )


def check_allocated_vbe_output(
    output_dtype: int,
    batch_size_per_feature_per_rank: list[list[int]] | None,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> None:
    """Raises unless these describe an output that several modules can share."""
    sizes = batch_size_per_feature_per_rank
    if not sizes or vbe_output is None or vbe_output_offsets is None:
        raise ValueError("`vbe_output`, `vbe_output_offsets` and `batch_size_per_feature_per_rank` must come together")
    facts = [
        ("the shape of `vbe_output_offsets`", [len(sizes[0]), len(sizes)], list(vbe_output_offsets.shape)),
        ("the device of `vbe_output_offsets`", vbe_output.device, vbe_output_offsets.device),
        ("`vbe_output_offsets.is_contiguous()`", True, vbe_output_offsets.is_contiguous()),
        ("the number of axes of `vbe_output`", 1, vbe_output.dim()),
        ("the dtype of `vbe_output`", sparse_type_int_to_dtype(output_dtype), vbe_output.dtype),
        ("`vbe_output.is_contiguous()`", True, vbe_output.is_contiguous()),
    ]
    for subject, expected, found in facts:
        if found != expected:
            raise ValueError(f"{subject} must be {expected}, but is {found}")
