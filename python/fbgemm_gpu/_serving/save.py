"""Brings a model's tables to its first rank, a chunk at a time, and writes them there."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import faults
from .files import Path, Writer
from .ranks import Ranks
from .tables import Extent, Table, Tables, chunks

#: The rank that gives each block of a table.
Owners = dict[Extent, int]


def _check_copies(table: Table) -> None:
    """Shards of a quantized table's columns each have a scale and a bias, where a checkpoint has one."""
    first: dict[Extent, Tensor] = {}
    for block in table.blocks:
        other = first.setdefault(block.extent, block.tensor)
        if other is not block.tensor and not torch.equal(other.cpu(), block.tensor.cpu()):
            raise ValueError(f"the shards of table `{table.name}` differ in a row's scale or bias: save it unsharded")


def _agree(tables: list[Table], ranks: Ranks) -> list[Owners]:
    """Finds who gives each block, of which the first rank that has one does, and gives each table its holder's type."""
    own = [(dataclasses.replace(table, blocks=[]), [block.extent for block in table.blocks]) for table in tables]
    gathered = ranks.all_gather(own)
    if len({tuple((table.name, table.rows, table.dim) for table, _ in of_rank) for of_rank in gathered}) > 1:
        raise ValueError("`model` and `names` must give the same tables on all ranks, but differ")
    found = []
    for t, table in enumerate(tables):
        owners: Owners = {}
        for rank, of_rank in enumerate(gathered):
            described, extents = of_rank[t]
            for extent in extents:
                owners.setdefault(extent, rank)
                table.dtype = described.dtype
                table.row_type = described.row_type
        held = sum(len(extent.rows) * len(extent.columns) for extent in owners)
        if held != table.rows * table.width:
            raise ValueError(f"the shards of table `{table.name}` have {held} of {table.rows * table.width} elements")
        found.append(owners)
    return found


def _describe(model: Tables) -> dict[str, Any]:
    tables = model.tables
    poolings = [table.pooling for table in tables]
    formats = {tuple(table.fp8) for table in tables if table.fp8} or {(4, 7)}
    if len(formats) > 1:
        raise ValueError(
            f"the FP8 tables of `model` must have one exponent's bits and bias, but have {sorted(formats)}"
        )
    # One unpooled lookup needs one dim.
    are_alike = len({(table.pooling, table.dim if table.pooling == "none" else 0) for table in tables}) == 1
    plan = {
        "tables": [{"rows": table.rows, "dim": table.dim, "row_type": table.row_type} for table in tables],
        "features": model.features,
        "output_dtype": "f32",
        "pooling": poolings[0] if are_alike else poolings,
        "bounds_check": "fatal" if model.refuses_bad_ids else "warning",
        "row_alignment": model.row_alignment,
        "fp8": formats.pop(),
    }
    return {"plan": plan, "table_names": [table.name for table in tables], "feature_names": model.feature_names}


def _gather(table: Table, owners: Owners, ranks: Ranks) -> Iterator[Tensor]:
    """The table's chunks, which have rows only on the first rank."""
    blocks = {block.extent: block for block in table.blocks}
    for rows in chunks(table.rows, table.width):
        parts = []
        with ranks.together():
            chunk = torch.empty(len(rows) if ranks.own == 0 else 0, table.width, dtype=table.dtype, device="cpu")
            for extent, owner in owners.items():
                part = extent.within(rows)
                if ranks.own not in (0, owner) or 0 in part.shape:
                    continue
                if owner == 0:
                    blocks[extent].read(part.rows, part.of(chunk, rows.start))
                    continue
                staged = torch.empty(part.shape, dtype=table.dtype, device=ranks.device)
                if ranks.own == owner:
                    blocks[extent].read(part.rows, staged)
                parts.append((part, owner, staged))
        for part, owner, staged in parts:
            if ranks.own == owner:
                ranks.send_to_first(staged)
            else:
                ranks.receive(staged, owner)
                part.of(chunk, rows.start).copy_(staged)
        yield chunk


def save(model: Tables, path: Path) -> None:
    ranks = Ranks(model.group)
    owners = _agree(model.tables, ranks)
    writer = None
    try:
        with ranks.together():
            for table in model.tables:
                _check_copies(table)
            for device in {block.tensor.device for table in model.tables for block in table.blocks}:
                faults._report(device)
            if ranks.own == 0:
                writer = Writer(path, _describe(model))
        for t, table in enumerate(model.tables):
            for chunk in _gather(table, owners[t], ranks):
                with ranks.together():
                    if writer is not None:
                        writer.write(t, chunk)
        with ranks.together():
            if writer is not None:
                writer.finish()
    finally:
        if writer is not None:
            writer.discard()
