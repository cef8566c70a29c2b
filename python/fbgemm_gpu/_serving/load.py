"""Fills the blocks that this rank holds from a checkpoint."""

import os

import torch

from .files import Checkpoint, Path
from .ranks import Ranks
from .tables import FLOATS, Table, Tables, chunks


def _match(tables: list[Table], checkpoint: Checkpoint, path: str) -> list[int]:
    """The number of each table in the file: by name or, if the file has no names, by position."""
    stored = checkpoint.plan["tables"]
    if not checkpoint.table_names and len(stored) != len(tables):
        raise ValueError(f"{path} has {len(stored)} tables without names, but `model` has {len(tables)}")
    numbers = {name: t for t, name in enumerate(checkpoint.table_names or [table.name for table in tables])}
    for table in tables:
        if table.name not in numbers:
            raise ValueError(f"{path} has no table `{table.name}`, but only {list(numbers)}")
        found = stored[numbers[table.name]]
        shape = [found["rows"], found["dim"]]
        if shape != [table.rows, table.dim]:
            raise ValueError(f"table `{table.name}` is {[table.rows, table.dim]} in `model`, but {shape} in {path}")
        if table.row_type not in FLOATS and table.row_type != found["row_type"]:
            raise ValueError(
                f"table `{table.name}` is of {table.row_type} in `model`, but of {found['row_type']} in {path}: "
                "quantize the file to that type first"
            )
        if table.fp8 not in (None, checkpoint.plan["fp8"]):
            raise ValueError(
                f"table `{table.name}` has the FP8 exponent bits and bias {table.fp8} in `model`, "
                f"but {checkpoint.plan['fp8']} in {path}"
            )
    return [numbers[table.name] for table in tables]


def _fill(table: Table, checkpoint: Checkpoint, number: int) -> None:
    dtype = FLOATS.get(table.row_type)
    for rows in chunks(table.rows, table.width):
        parts = [(block, part) for block in table.blocks if 0 not in (part := block.extent.within(rows)).shape]
        if not parts:
            continue
        chunk = checkpoint.read(number, rows, as_bytes=dtype is None)
        if dtype is not None:
            chunk = chunk.to(dtype).view(table.dtype)
        for block, part in parts:
            block.write(part.rows, part.of(chunk, rows.start))


def load(model: Tables, path: Path) -> None:
    ranks = Ranks(model.group)
    with ranks.together():
        checkpoint = Checkpoint(path)
        numbers = _match(model.tables, checkpoint, os.fsdecode(path))
    with ranks.together():
        for table, number in zip(model.tables, numbers, strict=True):
            _fill(table, checkpoint, number)


def read(path: Path) -> dict[str, torch.Tensor]:
    checkpoint = Checkpoint(path)
    tables = {}
    for t, table in enumerate(checkpoint.plan["tables"]):
        dtype = FLOATS.get(table["row_type"], torch.float32)
        values = torch.empty(table["rows"], table["dim"], dtype=dtype, device="cpu")
        for rows in chunks(*values.shape):
            values[rows.start : rows.stop] = checkpoint.read(t, rows, as_bytes=False)
        tables[checkpoint.table_names[t] if checkpoint.table_names else str(t)] = values
    return tables
