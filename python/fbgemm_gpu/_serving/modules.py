"""Finds the tables of our own modules."""

from typing import Any

import torch
from torch import Tensor

from .._inference.layout import unpadded_row_size_in_bytes
from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode
from .tables import FLOATS, Block, EncodedBlock, Table, Tables

_ROW_TYPES = {dtype: name for name, dtype in FLOATS.items()}
_BYTES = (torch.float8_e4m3fn, torch.uint8)


def refuse_growing(name: str) -> NotImplementedError:
    return NotImplementedError(f"table `{name}` grows by its ids, and a checkpoint has only tables of numbered rows")


def trained_table(name: str, rows: int, dim: int, pooling: str, dtype: torch.dtype) -> Table:
    """A table of training, without its blocks. One of 8 bits is saved as its values."""
    if dtype in _BYTES:
        dtype = torch.float32
    if dtype not in _ROW_TYPES:
        raise NotImplementedError(f"table `{name}` must be of FP32, FP16, BF16, NFP8 or INT8, but is of {dtype}")
    return Table(name, rows, dim, _ROW_TYPES[dtype], pooling, dtype, dim)


def trained_block(tensor: Tensor, row: int = 0, column: int = 0) -> Block:
    return (EncodedBlock if tensor.dtype in _BYTES else Block)(tensor.detach(), row, column)


def quantized_table(module: Any, number: int, rows: int, dim: int, pooling: str) -> Table:
    """The table that one of an inference module's is, or is a shard of, without its blocks."""
    name, _, _, kind, _ = module.embedding_specs[number]
    if getattr(module, "kv_embedding_cache_initialized", False):
        raise refuse_growing(name)
    if module.original_rows_per_table.numel():
        raise NotImplementedError(f"the module of table `{name}` is pruned, and a checkpoint has no `index_remapping`")
    row_type = _ROW_TYPES[kind.as_dtype()] if kind.is_float() and kind != SparseType.FP8 else kind.value
    fp8 = [module.fp8_exponent_bits, module.fp8_exponent_bias] if kind == SparseType.FP8 else None
    return Table(name, rows, dim, row_type, pooling, torch.uint8, unpadded_row_size_in_bytes(dim, kind), fp8=fp8)


def quantized_blocks(views: tuple[Tensor, Tensor | None], kind: SparseType, row: int, column: int) -> list[Block]:
    """`views` are what `split_embedding_weights` gives for a shard that starts at this row and value."""
    codes, scale_and_bias = views
    start = column * kind.bit_rate() // 8
    if scale_and_bias is None:
        return [Block(codes, row, start)]
    return [Block(scale_and_bias, row), Block(codes, row, scale_and_bias.shape[1] + start)]


def _pooling(module: Any) -> str:
    return PoolingMode(module.pooling_mode).name.lower()


def _refuses_bad_ids(module: Any) -> bool:
    return getattr(module, "bounds_check_mode_int", None) in (BoundsCheckMode.FATAL, BoundsCheckMode.V2_FATAL)


def of_training(module: Any) -> Tables:
    """A split, dense or stored module."""
    weights = module.split_embedding_weights()
    names = getattr(module, "table_names", None) or [""] * len(module.embedding_specs)
    if getattr(module, "kv_zch_params", None):
        raise refuse_growing(names[0] or "0")
    if isinstance(weights, tuple):
        weights = weights[0]
    tables = []
    for name, (rows, dim, *_), tensor in zip(names, module.embedding_specs, weights, strict=True):
        tables.append(trained_table(name, rows, dim, _pooling(module), tensor.dtype))
        tables[-1].blocks.append(trained_block(tensor))
    return Tables(tables, list(module.feature_table_map), [], refuses_bad_ids=_refuses_bad_ids(module))


def of_inference(module: Any) -> Tables:
    tables = []
    for t, ((_, rows, dim, kind, _), views) in enumerate(
        zip(module.embedding_specs, module.split_embedding_weights(), strict=True)
    ):
        tables.append(quantized_table(module, t, rows, dim, _pooling(module)))
        tables[-1].blocks += quantized_blocks(views, kind, 0, 0)
    features = list(module.feature_table_map)
    by_table = module.feature_names_per_table or []
    names = []
    if [len(own) for own in by_table] == [features.count(t) for t in range(len(tables))]:
        unused = [iter(own) for own in by_table]
        names = [next(unused[t]) for t in features]
    return Tables(tables, features, names, None, module.row_alignment, _refuses_bad_ids(module))
