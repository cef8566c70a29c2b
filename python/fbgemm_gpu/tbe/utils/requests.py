"""Random batches for a set of tables."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._unsupported import require_defaults
from .common import get_device

__all__ = ["TBERequest", "generate_requests"]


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


def _draw_sizes(first: int, second: int, count: int, distribution: str, generator: torch.Generator | None) -> Tensor:
    if distribution == "uniform":
        return torch.randint(first, second + 1, (count,), generator=generator)
    if distribution == "normal":
        return (first + second * torch.randn(count, generator=generator)).long()
    raise ValueError(f"a distribution must be 'normal' or 'uniform', but is {distribution!r}")


def _draw_zipf(
    bags: int, length: int, rows: int, alpha: float, oversample: int, generator: torch.Generator | None
) -> Tensor:
    """`[bags, length]` ranks, distinct within a bag, and lower the more often that they are drawn."""
    if length > rows:
        raise ValueError(f"a bag of {length} distinct rows needs `E` to be at least that, but it is {rows}")
    uniform = torch.rand(bags, length * max(oversample, 1), dtype=torch.float64, generator=generator)
    ranks: Tensor = (1 + uniform * ((rows + 1) ** (1 - alpha) - 1)) ** (1 / (1 - alpha))
    ranks = (ranks.long() - 1).clamp(0, rows - 1).sort().values
    # The lowest distinct draws are kept. A bag with too few is filled up with the ranks that follow its last.
    ranks[:, 1:] = ranks[:, 1:].masked_fill(ranks[:, 1:] == ranks[:, :-1], rows)
    ranks = ranks.sort().values[:, :length]
    positions = torch.arange(length)
    ranks = (ranks.masked_fill(ranks == rows, 0) - positions).cummax(1).values
    return ranks.clamp(max=rows - length) + positions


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
    by default.
    """
    require_defaults(
        requests_data_file=(requests_data_file, None),
        indices_file=(indices_file, None),
        offsets_file=(offsets_file, None),
        tables=(tables, None),
    )
    for name, per_table in (("Ls", Ls), ("Es", Es)):
        if per_table is not None and len(per_table) != T:
            raise ValueError(f"`{name}` must have {T} entries, but has {len(per_table)}")
    if Ls is not None and sigma_L is not None:
        raise ValueError("`Ls` and `sigma_L` cannot both be given")
    generator = torch.Generator().manual_seed(0) if deterministic_output else None

    sizes = None
    if sigma_B is not None:
        if vbe_num_ranks is None:
            raise ValueError("`sigma_B` needs `vbe_num_ranks`")
        sizes = (
            _draw_sizes(B, sigma_B, T * vbe_num_ranks, batch_size_dist, generator)
            .abs()
            .clamp(min=1)
            .view(T, -1)
            .tolist()
        )

    all_lengths = []
    all_indices = []
    for t in range(T):
        bags = sum(sizes[t]) if sizes else B
        rows = Es[t] if Es else E
        if sigma_L is None:
            lengths = torch.full((bags,), Ls[t] if Ls else L)
        else:
            lengths = _draw_sizes(L, sigma_L, bags, length_dist, generator).clamp(min=0)
        longest = int(lengths.max()) if bags else 0
        used = torch.arange(longest) < lengths.repeat(iters)[:, None]
        if alpha > 1:
            ranks = _draw_zipf(iters * bags, longest, rows, alpha, zipf_oversample_ratio, generator)
            drawn = torch.randperm(rows, generator=generator)[ranks]
        else:
            drawn = torch.randint(rows, used.shape, generator=generator)
        indices = drawn.masked_fill(~used, rows).sort().values[used].view(iters, int(lengths.sum()))
        count = indices.shape[1]
        for i in range(1, iters if reuse > 0 else 0):
            kept = torch.randperm(count, generator=generator)[: int(count * reuse)]
            indices[i, kept] = indices[i - 1, kept]
        if emulate_pruning and count:
            indices.scatter_(1, torch.randint(count, (iters, B // 2), generator=generator), -1)
        all_lengths.append(lengths)
        all_indices.append(indices)

    device = torch.device("cpu") if use_cpu else get_device()
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *all_lengths]).cumsum(0)
    return [
        TBERequest(
            indices.to(device, index_dtype or torch.int32, copy=True),
            offsets.to(device, offset_dtype or torch.int64, copy=True),
            torch.randn(len(indices), generator=generator).to(device) if weighted else None,
            sizes,
        )
        for indices in torch.cat(all_indices, dim=1)
    ]
