"""Random or recorded batches for a set of tables."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _draws
from .common import get_device

__all__ = [
    "TBERequest",
    "generate_batch_sizes_from_stats",
    "generate_indices_uniform",
    "generate_indices_zipf",
    "generate_int_data_from_stats",
    "generate_pooling_factors_from_stats",
    "generate_requests",
    "generate_requests_for_grouped_tables",
    "generate_requests_from_data_file",
    "maybe_to_dtype",
    "update_indices_with_random_pruning",
    "update_indices_with_random_reuse",
]


@dataclass
class TBERequest:
    """The arguments of one forward call."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None = None
    Bs_per_feature_per_rank: list[list[int]] | None = None

    def unpack_2(self) -> tuple[Tensor, Tensor]:
        return self.indices, self.offsets

    def unpack_3(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return *self.unpack_2(), self.per_sample_weights

    def unpack_4(self) -> tuple[Tensor, Tensor, Tensor | None, list[list[int]] | None]:
        return *self.unpack_3(), self.Bs_per_feature_per_rank


def _require_length(name: str, values: Sized | None, count: int) -> None:
    if values is not None and len(values) != count:
        raise ValueError(f"`{name}` must have {count} entries, but has {len(values)}")


def _generator(is_deterministic: bool) -> torch.Generator | None:
    return torch.Generator().manual_seed(0) if is_deterministic else None


def _requests(
    indices: list[Tensor],
    lengths: list[Tensor],
    sizes: list[list[int]] | None,
    weighted: bool,
    device: torch.device,
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.int32, torch.int64),
    generator: torch.Generator | None = None,
) -> list[TBERequest]:
    """Joins the features' `[iters, count]` indices and their bags' lengths into batches that share no tensor."""
    offsets = _draws.offsets(lengths)
    index_dtype, offset_dtype = dtypes
    return [
        TBERequest(
            batch.to(device, index_dtype, copy=True),
            offsets.to(device, offset_dtype, copy=True),
            torch.randn(len(batch), generator=generator).to(device) if weighted else None,
            sizes,
        )
        for batch in torch.cat(indices, dim=1)
    ]


def generate_requests(
    iters: int,
    B: int,
    T: int,
    L: int,
    E: int,
    reuse: float = 0.0,
    alpha: float = 1.0,
    zipf_oversample_ratio: int = 3,
    weighted: bool = False,
    requests_data_file: str | None = None,
    indices_file: str | None = None,
    offsets_file: str | None = None,
    tables: str | None = None,
    sigma_L: int | None = None,
    Ls: list[int] | None = None,
    sigma_B: int | None = None,
    emulate_pruning: bool = False,
    use_cpu: bool = False,
    deterministic_output: bool = False,
    length_dist: str = "normal",
    batch_size_dist: str = "normal",
    vbe_num_ranks: int | None = None,
    index_dtype: torch.dtype | None = None,
    offset_dtype: torch.dtype | None = None,
    Es: list[int] | None = None,
) -> list[TBERequest]:
    """`iters` batches of `B` bags of length `L` for each of `T` tables with `E` rows. All have the same offsets.

    `Ls` and `Es` give a length and a number of rows per table. `sigma_L` makes lengths random, and `sigma_B` the batch
    size of each of `vbe_num_ranks` ranks: each is a standard deviation, or the upper end of a uniform range that
    starts at `L` or `B`. Rows are uniform, or for `alpha` above 1 follow Zipf's law and are distinct within a bag.
    `reuse` is the share of a batch's indices that stay in the next, and `emulate_pruning` sets up to `B // 2` indices
    per table to -1. With `deterministic_output` every call gives the same batches. Indices are int32 and offsets int64
    by default. With a file, see `generate_requests_from_data_file`.
    """
    device = torch.device("cpu") if use_cpu else get_device()
    files = (requests_data_file, indices_file, offsets_file)
    if files != (None, None, None):
        if sigma_L is not None or sigma_B is not None:
            raise ValueError("`sigma_L` and `sigma_B` cannot be given with a file")
        options = (*files, tables, index_dtype, offset_dtype)
        return generate_requests_from_data_file(iters, B, T, L, E, weighted, device, *options)
    _require_length("Ls", Ls, T)
    _require_length("Es", Es, T)
    if Ls is not None and sigma_L is not None:
        raise ValueError("`Ls` and `sigma_L` cannot both be given")

    generator = _generator(deterministic_output)
    sizes = None if sigma_B is None else _draws.batch_sizes(B, T, sigma_B, vbe_num_ranks, batch_size_dist, generator)
    lengths = [
        _draws.bag_lengths(Ls[t] if Ls else L, sigma_L, sum(sizes[t]) if sizes else B, length_dist, generator)
        for t in range(T)
    ]
    indices = _draws.indices(iters, lengths, Es or [E] * T, alpha, zipf_oversample_ratio, generator)
    for of_table in indices:
        if reuse > 0:
            _draws.reuse(of_table, reuse, generator)
        if emulate_pruning:
            _draws.prune(of_table, B // 2, generator)
    dtypes = (index_dtype or torch.int32, offset_dtype or torch.int64)
    return _requests(indices, lengths, sizes, weighted, device, dtypes, generator)


def generate_requests_for_grouped_tables(
    iters: int,
    B: int | list[int],
    T: int,
    L: int,
    E: int,
    *,
    Ls: list[int],
    feature_table_map: list[int],
    Es: list[int],
    alpha: float = 1.0,
    weighted: bool = False,
) -> list[TBERequest]:
    """As `generate_requests`, for features that share `T` tables.

    `Ls` has a length for each feature, and `B` may have a batch size for each. `Es` has the rows of each table. `L` and
    `E` are the largest of those lists.
    """
    Bs = [B] * len(feature_table_map) if isinstance(B, int) else B
    for name, values, count in (("Es", Es, T), ("Ls", Ls, len(feature_table_map)), ("B", Bs, len(feature_table_map))):
        _require_length(name, values, count)
    if T < 1 or set(feature_table_map) != set(range(T)):
        raise ValueError(f"`feature_table_map` must name each of {T} tables and no other, but is {feature_table_map}")
    for name, values, least in (("iters", [iters], 1), ("B", Bs, 1), ("Es", Es, 1), ("Ls", Ls, 0)):
        if min(values) < least:
            raise ValueError(f"`{name}` must be at least {least}, but has {min(values)}")
    if (L, E) != (max(Ls), max(Es)):
        raise ValueError(f"`L` and `E` must be the largest of `Ls` and `Es`, {max(Ls)} and {max(Es)}, not {L} and {E}")
    lengths = [torch.full((bags,), length) for bags, length in zip(Bs, Ls, strict=True)]
    indices = _draws.indices(iters, lengths, [Es[table] for table in feature_table_map], alpha)
    sizes = None if isinstance(B, int) else [[bags] for bags in B]
    return _requests(indices, lengths, sizes, weighted, get_device())


def generate_requests_from_data_file(
    iters: int,
    B: int,
    T: int,
    L: int,
    E: int,
    weighted: bool,
    device: torch.device,
    requests_data_file: str | None = None,
    indices_file: str | None = None,
    offsets_file: str | None = None,
    tables: str | None = None,
    index_dtype: torch.dtype | None = None,
    offset_dtype: torch.dtype | None = None,
) -> list[TBERequest]:
    """`iters` copies of a batch that `torch.save` has written: indices and offsets in one tuple, or in two files.

    `tables`, such as "0,3", picks some of its tables. `B`, `T` and `E` must fit the batch, and `L` must be the whole
    part of its indices for each bag or, as in FBGEMM, for each sample.
    """
    if requests_data_file and not (indices_file or offsets_file):
        indices, offsets, *_ = torch.load(requests_data_file, "cpu", weights_only=True)
    elif indices_file and offsets_file and not requests_data_file:
        indices, offsets = (torch.load(file, "cpu", weights_only=True) for file in (indices_file, offsets_file))
    else:
        raise ValueError("either `requests_data_file`, or `indices_file` and `offsets_file`, must be given")
    offsets = offsets.flatten()
    stored, rest = divmod(len(offsets) - 1, B)
    chosen = list(range(stored)) if tables is None else [int(table) for table in tables.split(",")]
    if rest or len(chosen) != T or not all(0 <= table < stored for table in chosen):
        raise ValueError(f"the file's {len(offsets) - 1} bags do not fit B={B}, T={T} and tables={tables!r}")
    bounds = [offsets[table * B : (table + 1) * B + 1] for table in chosen]
    parts = [indices.flatten()[own[0] : own[-1]] for own in bounds]
    count = sum(map(len, parts))
    if L not in (count // (T * B), count // B):
        raise ValueError(f"`L` must be the file's mean length, {count // (T * B)}, but is {L}")
    if count and (highest := int(torch.cat(parts).max())) >= E:
        raise ValueError(f"`E` must be above the file's highest index, {highest}, but is {E}")
    dtypes = (index_dtype or indices.dtype, offset_dtype or offsets.dtype)
    repeated = [part.expand(iters, -1) for part in parts]
    return _requests(repeated, [own.diff() for own in bounds], None, weighted, device, dtypes)


# The steps of `generate_requests`, one by one.


def generate_int_data_from_stats(mu: int, sigma: int, size: int, distribution: str) -> Any:
    """A NumPy array of integers: uniform from `mu` to `sigma`, or normal."""
    return _draws.sizes(mu, sigma, size, distribution).numpy()


def generate_batch_sizes_from_stats(
    B: int, T: int, sigma_B: int, vbe_num_ranks: int, batch_size_dist: str
) -> tuple[list[int], list[list[int]]]:
    """Random batch sizes: for each feature, and for each feature and rank."""
    sizes = _draws.batch_sizes(B, T, sigma_B, vbe_num_ranks, batch_size_dist)
    return [sum(of_feature) for of_feature in sizes], sizes


def generate_pooling_factors_from_stats(
    iters: int, Bs: list[int], L: int, sigma_L: int, length_dist: str
) -> tuple[int, Tensor]:
    """The longest of a batch's random lengths, and the offsets of `iters` such batches in a row."""
    lengths = _draws.bag_lengths(L, sigma_L, sum(Bs), length_dist)
    return int(lengths.max()), _draws.offsets([lengths] * iters)


def _indices(
    iters: int, Bs: list[int], L: int, offsets: Tensor | None, rows: list[int], device: torch.device | None, *zipf: Any
) -> Tensor:
    _require_length("Es", rows, len(Bs))
    lengths = torch.full((sum(Bs),), L) if offsets is None else offsets[: sum(Bs) + 1].cpu().diff()
    if offsets is not None and not torch.equal(offsets.cpu().diff(), lengths.repeat(iters)):
        raise ValueError(f"`L_offsets` must have the same {sum(Bs)} lengths {iters} times, but has others")
    drawn = torch.cat(_draws.indices(iters, lengths.split(Bs), rows, *zipf), dim=1)
    return (drawn if offsets is None else drawn.flatten()).to(device or get_device(), torch.int32)


def generate_indices_uniform(
    iters: int,
    Bs: list[int],
    L: int,
    E: int,
    use_variable_L: bool,
    L_offsets: Tensor,
    device: torch.device | None = None,
    Es: list[int] | None = None,
) -> Tensor:
    """Uniform indices: a row for each batch or, with `use_variable_L`, a vector that `L_offsets` cuts into bags."""
    return _indices(iters, Bs, L, L_offsets if use_variable_L else None, Es or [E] * len(Bs), device)


def generate_indices_zipf(
    iters: int,
    Bs: list[int],
    L: int,
    E: int,
    alpha: float,
    zipf_oversample_ratio: int,
    use_variable_L: bool,
    L_offsets: Tensor,
    deterministic_output: bool,
    device: torch.device | None = None,
    Es: list[int] | None = None,
) -> Tensor:
    """As `generate_indices_uniform`, but by Zipf's law."""
    zipf = (alpha, zipf_oversample_ratio, _generator(deterministic_output))
    return _indices(iters, Bs, L, L_offsets if use_variable_L else None, Es or [E] * len(Bs), device, *zipf)


def update_indices_with_random_reuse(
    iters: int, Bs: list[int], L: int, reuse: float, indices: Tensor, device: torch.device | None = None
) -> Tensor:
    """Copies the share `reuse` of each row of `indices` to the next, in place."""
    for of_feature in indices[:iters].split([bags * L for bags in Bs], dim=1):
        _draws.reuse(of_feature, reuse)
    return indices


def update_indices_with_random_pruning(iters: int, B: int, T: int, L: int, indices: Tensor) -> Tensor:
    """Sets up to `B // 2` of each batch and table in `[iters, T, B * L]` indices to -1, in place."""
    for table in range(T):
        _draws.prune(indices[:iters, table, : B * L], B // 2)
    return indices


def maybe_to_dtype(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype or tensor.dtype)
