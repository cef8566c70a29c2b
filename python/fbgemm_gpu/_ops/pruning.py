"""Zero-collision hashing, and pruning."""

import time

import torch
from torch import Tensor
from torch.library import get_ctx

from .register import register_decomposition, register_fake

_ops = torch.ops.fbgemm_rs


@register_fake("create_zch_buffer")
def _buffers(
    size: int, support_evict: bool = False, device: torch.device | None = None, long_type: bool = False
) -> tuple[Tensor, Tensor | None]:
    identities = torch.empty((size, 1), dtype=torch.int64 if long_type else torch.int32, device=device)
    return identities, torch.empty_like(identities, dtype=torch.int32) if support_evict else None


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(f"zero_collision_hash: {message}")


@register_decomposition("zero_collision_hash")
def zero_collision_hash(
    ids: Tensor,
    identities: Tensor,
    reach: int,
    wraps: bool = False,
    hours: int = -1,
    readonly: bool = False,
    sizes: Tensor | None = None,
    starts: Tensor | None = None,
    stamps: Tensor | None = None,
    to_host: bool = False,
    no_fallback: bool = False,
    by_second_hash: bool = False,
    given: Tensor | None = None,
    threshold: int = -1,
    policy: int = 0,
    percent: int = -1,
    reserved: int = -1,
    draws: Tensor | None = None,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    _require(identities.shape[1:] == (1,), f"`identities` must have one column, but is of shape {identities.shape}")
    _require(policy in (0, 1), f"`eviction_policy` must be 0 or 1, but is {policy}")
    _require(
        percent == reserved == -1 or (0 <= percent <= 100 and reserved > 0),
        f"`opt_in_prob` and `num_reserved_slots` must be -1, or a percentage and above 0, "
        f"but are {percent} and {reserved}",
    )
    probing = (ids, identities, reach, max(reserved, 0), wraps, not no_fallback, not by_second_hash, starts, sizes)
    evicted = None
    if readonly:
        slots = _ops.zch_find(*probing)
    else:
        _require(hours <= 0 or (given is None and threshold == -1), "`exp_hours` excludes `input_metadata`")
        _require((given is None) == (threshold == -1), "`input_metadata` and `eviction_threshold` must come together")
        expires = hours > 0 or threshold > 0 or policy == 1
        _require(expires == (stamps is not None), "`metadata` must be given if and only if slots can expire")
        if expires and given is None:
            hour = int(time.time()) // 3600
            given = ids.new_full((1,), hour, dtype=torch.int32)
            threshold = hour - hours if hours > 0 else -1
        if percent == 0 and draws is None:
            draws = torch.zeros_like(ids)
        slots, evicted = _ops.zch_take(*probing, stamps, given, threshold, policy == 1, draws, percent, counts)
    return slots.cpu() if to_host else slots, evicted if stamps is not None else None


@register_fake("fbgemm_rs::zch_take")
def _take(ids: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    evicts = rest[8] is not None and not ids.is_meta
    slots = ids.new_empty(ids.shape, dtype=torch.int64)
    return slots, ids.new_empty(get_ctx().new_dynamic_size() if evicts else 0, dtype=torch.int64)


@register_fake("murmur_hash3")
def _hash(ids: Tensor, y: int, seed: int) -> Tensor:
    return ids.new_empty(() if ids.numel() == 1 else ids.shape, dtype=torch.int64)
