"""Joining and splitting jagged tensors, with the arguments of generative-recommenders."""

from typing import cast

import torch
from torch import Tensor

__all__ = ["concat_2D_jagged", "split_2D_jagged"]

_ops = torch.ops.fbgemm_rs


def concat_2D_jagged(
    max_seq_len: int | None,
    values_left: Tensor,
    values_right: Tensor,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: object = None,
) -> Tensor:
    """Each sequence of `values_left`, followed by the same sequence of `values_right`.

    A side without offsets has equally many rows for each sequence: `max_len_left` or `max_len_right`, if that is given.
    The result's offsets are the sums of the sides'. `max_seq_len` and `kernel` change nothing here.
    """
    if offsets_left is None and offsets_right is None and max_len_left:
        sequences = values_left.shape[0] // max_len_left
        _require_rows("left", values_left, sequences * max_len_left)
        offsets_left = torch.arange(sequences + 1, device=values_left.device) * max_len_left
    if offsets_left is None and offsets_right is not None and max_len_left is not None:
        _require_rows("left", values_left, (offsets_right.numel() - 1) * max_len_left)
    if offsets_right is None and offsets_left is not None and max_len_right is not None:
        _require_rows("right", values_right, (offsets_left.numel() - 1) * max_len_right)
    dtype = torch.promote_types(values_left.dtype, values_right.dtype)
    values = values_left.to(dtype), values_right.to(dtype)
    joined: Tensor = _ops.concat_2D_jagged.default(*values, offsets_left, offsets_right)[0]
    return joined


def _require_rows(side: str, values: Tensor, rows: int) -> None:
    if values.shape[0] != rows:
        raise ValueError(
            f"concat_2D_jagged: `values_{side}` must have `max_len_{side}` rows for each sequence, {rows} in all, "
            f"but has {values.shape[0]}"
        )


def split_2D_jagged(
    max_seq_len: int | None,
    values: Tensor,
    total_len_left: int | None = None,
    total_len_right: int | None = None,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: object = None,
) -> tuple[Tensor, Tensor]:
    """The inverse of `concat_2D_jagged`: the first rows of each sequence, and the others.

    A side without offsets has `max_len_left` or `max_len_right` rows for each sequence. If both sides have offsets and
    neither total is given, this waits for a GPU.
    """
    rows = values.shape[0]
    if offsets_left is None and offsets_right is None and max_len_left and max_len_right is not None:
        sequences = rows // (max_len_left + max_len_right)
        offsets_left = torch.arange(sequences + 1, device=values.device) * max_len_left
        total_len_left = sequences * max_len_left
    if offsets_left is None and offsets_right is not None and max_len_left is not None:
        total_len_left = (offsets_right.numel() - 1) * max_len_left
    if offsets_right is None and offsets_left is not None and max_len_right is not None:
        total_len_right = (offsets_left.numel() - 1) * max_len_right
    if total_len_left is None:
        total_len_left = _last(offsets_left, offsets_right, rows) if total_len_right is None else rows - total_len_right
    elif total_len_right is not None and total_len_left + total_len_right != rows:
        raise ValueError(f"split_2D_jagged: `values` must have {total_len_left} + {total_len_right} rows, not {rows}")
    left, right = _ops.split_2D_jagged.default(values, offsets_left, offsets_right, total_len_left)
    return left, right


def _last(offsets_left: Tensor | None, offsets_right: Tensor | None, rows: int) -> int:
    """The left side's rows, by the closing offset of either side."""
    offsets = offsets_right if offsets_left is None else offsets_left
    if offsets is None or offsets.dim() != 1 or offsets.numel() == 0:
        raise ValueError("split_2D_jagged: `offsets_left` or `offsets_right` must be a vector with a closing offset")
    # Unlike `int`, `item` gives an exported program a symbol.
    last = cast(int, offsets[-1].clamp(0, rows).item())
    return rows - last if offsets_left is None else last
