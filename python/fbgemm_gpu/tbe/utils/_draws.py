"""Draws the sizes and indices of random batches, on the CPU. Without a generator, torch's own is used."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sizes(first: float, second: int, count: int, distribution: str, generator: torch.Generator | None = None) -> Tensor:
    """The two numbers are the ends of a uniform distribution, or the mean and standard deviation of a normal one."""
    if distribution == "uniform":
        return torch.randint(int(first), second + 1, (count,), generator=generator)
    if distribution == "normal":
        return (first + second * torch.randn(count, generator=generator)).long()
    raise ValueError(f"a distribution must be 'normal' or 'uniform', but is {distribution!r}")


def batch_sizes(
    B: int, features: int, sigma_B: int, ranks: int | None, distribution: str, generator: torch.Generator | None = None
) -> list[list[int]]:
    """A size of at least 1 for each feature and rank."""
    if ranks is None:
        raise ValueError("`sigma_B` needs `vbe_num_ranks`")
    drawn = sizes(B, sigma_B, features * ranks, distribution, generator)
    return drawn.abs().clamp(min=1).view(features, ranks).tolist()


def bag_lengths(
    L: float, sigma_L: int | None, bags: int, distribution: str, generator: torch.Generator | None = None
) -> Tensor:
    if sigma_L is None:
        return torch.full((bags,), int(L))
    return sizes(L, sigma_L, bags, distribution, generator).clamp(min=0)


def offsets(lengths: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)


def _zipf(
    bags: int, length: int, rows: int, alpha: float, oversample: int, generator: torch.Generator | None
) -> Tensor:
    """`[bags, length]` ranks, distinct within a bag, and lower the more often that they are drawn."""
    uniform = torch.rand(bags, length * max(oversample, 1), dtype=torch.float64, generator=generator)
    ranks: Tensor = (1 + uniform * ((rows + 1) ** (1 - alpha) - 1)) ** (1 / (1 - alpha))
    ranks = (ranks.long() - 1).clamp(0, rows - 1).sort().values
    # The lowest distinct draws are kept. A bag with too few is filled up with the ranks that follow its last.
    ranks[:, 1:] = ranks[:, 1:].masked_fill(ranks[:, 1:] == ranks[:, :-1], rows)
    ranks = ranks.sort().values[:, :length]
    positions = torch.arange(length)
    ranks = (ranks.masked_fill(ranks == rows, 0) - positions).cummax(1).values
    return ranks.clamp(max=rows - length) + positions


def _longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def indices(
    iters: int,
    lengths: Sequence[Tensor],
    rows: Sequence[int],
    alpha: float = 1.0,
    oversample: int = 3,
    generator: torch.Generator | None = None,
) -> list[Tensor]:
    """For each feature, `[iters, sum of its lengths]` indices that are sorted within a bag.

    They are uniform unless `alpha` is above 1, and also in a table that is too small for bags of distinct rows.
    """
    longest = [_longest(own) for own in lengths]
    if alpha > 1 and max(longest) > max(rows):
        raise ValueError(f"a bag of {max(longest)} distinct rows needs `E` to be at least that, but it is {max(rows)}")
    found = []
    for own, width, count in zip(lengths, longest, rows, strict=True):
        used = torch.arange(width) < own.repeat(iters)[:, None]
        if alpha > 1 and width <= count:
            ranks = _zipf(len(used), width, count, alpha, oversample, generator)
            drawn = torch.randperm(count, generator=generator)[ranks]
        else:
            drawn = torch.randint(count, used.shape, generator=generator)
        found.append(drawn.masked_fill(~used, count).sort().values[used].view(iters, int(own.sum())))
    return found


def reuse(indices: Tensor, share: float, generator: torch.Generator | None = None) -> None:
    """Copies a share of each batch of one feature's indices to the next batch."""
    iters, count = indices.shape
    for i in range(1, iters):
        kept = torch.randperm(count, generator=generator)[: int(count * share)].to(indices.device)
        indices[i, kept] = indices[i - 1, kept]


def prune(indices: Tensor, most: int, generator: torch.Generator | None = None) -> None:
    """Sets up to `most` indices in each batch of one feature to -1."""
    iters, count = indices.shape
    if count:
        indices.scatter_(1, torch.randint(count, (iters, most), generator=generator).to(indices.device), -1)
