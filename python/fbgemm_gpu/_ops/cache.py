"""How FBGEMM's lookups in the cache are traced."""

import torch
from torch import Tensor

from .register import register_decomposition


@register_decomposition("lxu_cache_lookup", "direct_mapped_lxu_cache_lookup")
def lxu_cache_lookup(
    keys: Tensor,
    state: Tensor,
    invalid: int = -1,
    gather: bool = False,
    stats: Tensor | None = None,
    count: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    output = keys.new_full(keys.shape, -1, dtype=torch.int32) if output is None else output
    torch.ops.fbgemm_rs.lxu_cache_lookup(keys, state, invalid, gather, stats, count, output)
    return output
