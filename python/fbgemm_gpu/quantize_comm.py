"""The codec that TorchRec's quantized collectives use."""

import os
import warnings
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from . import quantize_utils as utils
from .quantize_utils import RoundingMode
from .split_embedding_configs import SparseType
from .split_table_batched_embeddings_ops_common import round_up

__all__ = ["MX_GROUP_SIZE_DEFAULT", "QuantizationContext", "QuantizedCommCodec", "ROW_DIM_DEFAULT", "none_throws"]

ROW_DIM_DEFAULT = 32
MX_GROUP_SIZE_DEFAULT = 32

_CASTS = {
    SparseType.FP32: lambda tensor: tensor,
    SparseType.FP16: utils.fp32_to_fp16_with_clamp,
    SparseType.BF16: utils.fp32_to_bf16_with_clamp,
}
_PRECISIONS = [*_CASTS, SparseType.FP8, SparseType.INT8, SparseType.MX4]
_Value = TypeVar("_Value")


def none_throws(optional: _Value | None, message: str = "Unexpected `None`") -> _Value:
    """The value, which must not be None."""
    if optional is None:
        raise AssertionError(message)
    return optional


@dataclass
class QuantizationContext:
    """What one collective's `encode` and `decode` share."""

    #: The values that share a scale under INT8 and FP8. FP8 has no scales unless this is above zero.
    row_dim: int = ROW_DIM_DEFAULT
    #: The bytes that those values become. `encode` sets it.
    row_dim_quant: int = -1
    mx_group_size: int = MX_GROUP_SIZE_DEFAULT
    rounding_mode: RoundingMode | None = RoundingMode.even
    #: `padded_size` sets it.
    padded_dim_sum_per_rank: list[int] | None = None


def _row_bytes(row_dim: int) -> int:
    return round_up(row_dim, 4) + 8


def _pieces(length: int, size: int) -> int:
    torch._check_value(length % size == 0, lambda: f"`input_len` must be a multiple of {size}, but is {length}")
    return length // size


class QuantizedCommCodec:
    """Turns F32 tensors into `comm_precision` and back. Under FP16 and BF16 they travel multiplied by `loss_scale`."""

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: RoundingMode | None = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        if comm_precision not in _PRECISIONS:
            names = [precision.name for precision in _PRECISIONS]
            raise ValueError(f"`comm_precision` must be one of {names}, but is {comm_precision!r}")
        if loss_scale is not None and comm_precision not in (SparseType.FP16, SparseType.BF16):
            warnings.warn(f"`loss_scale` has no effect under {comm_precision.name}", stacklevel=2)
            loss_scale = None
        is_mx = comm_precision == SparseType.MX4
        self._comm_precision = comm_precision
        self._loss_scale = loss_scale
        self._is_fwd = is_fwd
        self._row_dim = row_dim if row_dim is not None else MX_GROUP_SIZE_DEFAULT if is_mx else -1
        self._rounding_mode = RoundingMode.even if rounding_mode is None and is_mx else rounding_mode
        self._output_dtype = output_dtype

    @property
    def quantized_dtype(self) -> torch.dtype:
        return self._comm_precision.as_dtype()

    def create_context(self) -> QuantizationContext:
        if self._comm_precision == SparseType.MX4:
            return QuantizationContext(self._row_dim, mx_group_size=self._row_dim, rounding_mode=self._rounding_mode)
        return QuantizationContext(self._row_dim if self._comm_precision == SparseType.FP8 else ROW_DIM_DEFAULT)

    def _with_rows(self, ctx: QuantizationContext | None) -> QuantizationContext | None:
        """The context, if values travel in rows with a scale."""
        if self._comm_precision == SparseType.INT8 and ctx is None:
            raise ValueError("`ctx` must come from `create_context` under INT8, but is None")
        scaled = self._comm_precision == SparseType.FP8 and ctx is not None and ctx.row_dim > 0
        return ctx if scaled or self._comm_precision == SparseType.INT8 else None

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if self._comm_precision in _CASTS:
            scaled = input_tensor if self._loss_scale is None else input_tensor * self._loss_scale
            return _CASTS[self._comm_precision](scaled)  # type: ignore[no-any-return]
        if self._comm_precision == SparseType.MX4:
            ctx = ctx or QuantizationContext()
            return utils.fp32_to_mx4(input_tensor, ctx.mx_group_size, rounding_mode=ctx.rounding_mode).flatten()
        if (ctx := self._with_rows(ctx)) is None:
            return utils.fp32_to_hfp8_with_clamp(input_tensor)
        rows = input_tensor.reshape(-1, ctx.row_dim) if ctx.row_dim > 0 else input_tensor
        encoded: Tensor
        if self._comm_precision == SparseType.FP8:
            encoded = torch.ops.fbgemm.FloatToFP8RowwiseQuantized(rows, self._is_fwd)
        else:
            encoded = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(rows)
        ctx.row_dim_quant = encoded.shape[-1]
        return encoded.flatten()  # type: ignore[no-any-return]

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """The result is F32, or `output_dtype` under MX4 and FP8 with scales."""
        if input_tensor.dtype != self.quantized_dtype:
            raise ValueError(f"`input_tensor` must be {self.quantized_dtype}, but is {input_tensor.dtype}")
        if self._comm_precision in _CASTS:
            return input_tensor.float() if self._loss_scale is None else input_tensor.float() / self._loss_scale
        if self._comm_precision == SparseType.MX4:
            group_size = (ctx or QuantizationContext()).mx_group_size
            return utils.mx4_to_float(input_tensor, group_size, output_dtype=self._output_dtype)
        if (ctx := self._with_rows(ctx)) is None:
            return utils.hfp8_to_fp32(input_tensor)
        rows = input_tensor.reshape(-1, ctx.row_dim_quant if ctx.row_dim_quant > 0 else _row_bytes(ctx.row_dim))
        decoded: Tensor
        if self._comm_precision == SparseType.FP8:
            dtype = (self._output_dtype or SparseType.FP32).as_int()
            decoded = torch.ops.fbgemm.FP8RowwiseQuantizedToFloat(rows, self._is_fwd, dtype)
        else:
            decoded = torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(rows)
        return decoded.flatten()  # type: ignore[no-any-return]

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        """The elements that `encode` makes of this many."""
        if self._comm_precision == SparseType.MX4:
            group_size = (ctx or QuantizationContext()).mx_group_size
            return _pieces(input_len, group_size) * (group_size // 2 + 1)
        rows = self._with_rows(ctx)
        return input_len if rows is None else _pieces(input_len, rows.row_dim) * _row_bytes(rows.row_dim)

    def _padding_unit(self, ctx: QuantizationContext) -> int | None:
        """What the width of rows is padded to a multiple of. TorchRec pads FP8 rows only if this variable says so."""
        if self._comm_precision == SparseType.MX4:
            return ctx.mx_group_size
        has_scales = self._comm_precision == SparseType.FP8 and self._row_dim > 0
        return ctx.row_dim if has_scales and int(os.environ.get("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", 0)) else None

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: QuantizationContext
    ) -> tuple[int, int]:
        """The width that this rank's rows have after `decode`, and how much of it is padding."""
        width = input_tensor.shape[min(input_tensor.dim() - 1, 1)]
        if input_tensor.dim() == 1 or (unit := self._padding_unit(qcomm_ctx)) is None:
            return width, 0
        if input_tensor.shape[1:] != (dim_per_rank[my_rank],):
            raise ValueError(f"`input_tensor` must have {dim_per_rank[my_rank]} columns, but is {input_tensor.shape}")
        padded = qcomm_ctx.padded_dim_sum_per_rank = [round_up(dim, unit) for dim in dim_per_rank]
        return padded[my_rank], padded[my_rank] - width
