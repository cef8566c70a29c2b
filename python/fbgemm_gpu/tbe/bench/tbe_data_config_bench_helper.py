"""Makes batches of a `TBEDataConfig`, with the generator of `fbgemm bench`."""

import torch
from torch import Tensor

from ..utils import _draws
from ..utils.common import get_device, round_up
from ..utils.requests import TBERequest, _requests, _require_length
from .tbe_data_config import TBEDataConfig

__all__ = [
    "generate_embedding_dims",
    "generate_feature_requires_grad",
    "generate_requests",
    "generate_requests_with_Llist",
]


def _device(config: TBEDataConfig) -> torch.device:
    return torch.device("cpu") if config.use_cpu else get_device()


def _batches(
    config: TBEDataConfig, iters: int, lengths: list[Tensor], sizes: list[list[int]] | None
) -> list[TBERequest]:
    laws = config.indices_params_list or [config.indices_params] * config.T
    indices = []
    for law, rows, own in zip(laws, config.Es or [config.E] * config.T, lengths, strict=True):
        count = int(own.sum())
        drawn = torch.ops.fbgemm.tbe_generate_indices_from_distribution(
            law.heavy_hitters, law.zipf_q, law.zipf_s, int(rows), iters * count
        )
        # The operator gives the same sequence on every call, so features would repeat each other.
        indices.append(drawn[torch.randperm(len(drawn))].view(iters, count))
    dtypes = (config.indices_params.index_dtype or torch.int64, config.indices_params.offset_dtype or torch.int64)
    return _requests(indices, lengths, sizes, config.weighted, _device(config), dtypes)


def generate_requests(
    tbe_data_config: TBEDataConfig, iters: int = 1, batch_size_per_feature_per_rank: list[list[int]] | None = None
) -> list[TBERequest]:
    """`iters` batches with the same offsets. Batch sizes that are given here take the place of the configuration's."""
    config = tbe_data_config
    batch = config.batch_params
    pooling = config.pooling_params
    sizes = batch_size_per_feature_per_rank or None
    _require_length("batch_size_per_feature_per_rank", sizes, config.T)
    if sizes is None and batch.sigma_B is not None:
        distribution = batch.vbe_distribution or "normal"
        sizes = _draws.batch_sizes(batch.B, config.T, batch.sigma_B, batch.vbe_num_ranks, distribution)
    lengths = []
    for feature in range(config.T):
        mean, sigma = (int(pooling.Ls[feature]), None) if pooling.Ls else (pooling.L, pooling.sigma_L)
        bags = sum(sizes[feature]) if sizes else batch.B
        lengths.append(_draws.bag_lengths(mean, sigma, bags, pooling.length_distribution or "normal"))
    return _batches(config, iters, lengths, sizes)


def generate_requests_with_Llist(
    tbe_data_config: TBEDataConfig,
    L_list: Tensor,
    iters: int = 1,
    batch_size_per_feature_per_rank: list[list[int]] | None = None,
) -> list[TBERequest]:
    """As `generate_requests`, for the configuration's `Bs` and normal lengths around each feature's in `L_list`."""
    Bs = tbe_data_config.batch_params.Bs
    if Bs is None:
        raise ValueError("`tbe_data_config` must have `Bs` in its `batch_params`")
    _require_length("L_list", L_list, len(Bs))
    sigma = tbe_data_config.pooling_params.sigma_L or 0
    lengths = [_draws.bag_lengths(float(L), sigma, bags, "normal") for L, bags in zip(L_list, Bs, strict=True)]
    return _batches(tbe_data_config, iters, lengths, batch_size_per_feature_per_rank)


def generate_embedding_dims(tbe_data_config: TBEDataConfig) -> tuple[int, list[int]]:
    """The mean dim and each feature's. Without `Ds`, mixed ones are multiples of 4 from half of `D` to 1.5 times it."""
    config = tbe_data_config
    dims = config.Ds or [config.D] * config.T
    if config.mixed_dim and not config.Ds:
        drawn = torch.randint(config.D // 2, config.D * 3 // 2, (config.T,))
        dims = [round_up(max(dim, 1), 4) for dim in drawn.tolist()]
    return sum(dims) // len(dims), dims


def generate_feature_requires_grad(tbe_data_config: TBEDataConfig, size: int) -> Tensor:
    """A `feature_requires_grad` with `size` ones, at random features."""
    if not 0 <= size <= tbe_data_config.T:
        raise ValueError(f"`size` must be from 0 to {tbe_data_config.T}, but is {size}")
    return (torch.randperm(tbe_data_config.T) < size).to(_device(tbe_data_config), torch.int32)
