"""Between values and the rows of a training table. A row of INT8 is its codes, and then a scale and a bias in FP32."""

import torch
from torch import Tensor

from ..tbe.config import INT8_EMB_ROW_DIM_OFFSET

#: The values that are drawn at a time for a table of 8 bits.
_STAGING_VALUES = 1 << 24


def row_width(dtype: torch.dtype, dim: int) -> int:
    """The elements of a row with this many values."""
    return dim + INT8_EMB_ROW_DIM_OFFSET if dtype == torch.uint8 else dim


def encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows of this type that are nearest to `[rows, dim]` values."""
    if values.dtype == dtype or dtype.itemsize > 1:
        return values.to(dtype)
    if dtype != torch.uint8:
        largest = torch.finfo(dtype).max
        return values.clamp(-largest, largest).to(dtype)
    # A GPU pads the codes to a multiple of four.
    rows = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(values.float())
    return torch.cat([rows[:, : values.shape[1]], rows[:, -INT8_EMB_ROW_DIM_OFFSET:]], dim=1)


def decode(rows: Tensor) -> Tensor:
    """The values of rows: as FP32 if those have 8 bits, and else as they are."""
    if rows.dtype != torch.uint8:
        return rows.float() if rows.itemsize == 1 else rows
    dim = rows.shape[1] - INT8_EMB_ROW_DIM_OFFSET
    padded = torch.cat([rows[:, :dim], rows.new_zeros(len(rows), -dim % 4), rows[:, dim:]], dim=1)
    values: Tensor = torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(padded)
    return values[:, :dim]


def fill_uniform(table: Tensor, dim: int, low: float, high: float) -> None:
    if table.itemsize > 1:
        table.uniform_(low, high)
    elif not table.is_meta:
        for rows in table.split(-(-_STAGING_VALUES // dim)):
            values = torch.empty(len(rows), dim, dtype=torch.float32, device=table.device).uniform_(low, high)
            rows.copy_(encode(values, table.dtype))


def zero_rows(tensor: Tensor, rows: Tensor) -> None:
    """For a table or its state. Torch cannot fill FP8 by index."""
    (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).index_fill_(0, rows.to(tensor.device), 0)
