"""Moves tables between PyTorch and the checkpoints that Rust and the `fbgemm` command read. Not in FBGEMM.

A model is a TBE module, a TorchRec collection, or any module that has some. `docs/serving.md` has the whole path.
"""

import os
from collections.abc import Sequence

import torch

from ._serving import load as _load
from ._serving import save as _save
from ._serving.search import find_tables as _find_tables

__all__ = ["load_tables", "read_tables", "save_tables"]


def save_tables(model: torch.nn.Module, path: str | os.PathLike[str], names: Sequence[str] | None = None) -> None:
    """Write all tables with their names, types, features and poolings, and without any optimizer's state.

    `names` replaces the tables' own. It takes little memory, and `path` is replaced only by a whole file. If the model
    is sharded over ranks, all call this, the first one writes, and an error in writing is raised on all.
    """
    with torch.no_grad():
        _save.save(_find_tables(model, names), path)


def load_tables(model: torch.nn.Module, path: str | os.PathLike[str], names: Sequence[str] | None = None) -> None:
    """Fill each table from the file's of the same name, however either model was sharded.

    A table takes the values of any type, but a quantized one of inference needs its own. Nothing changes if the file
    is damaged or does not fit. If the model is sharded over ranks, all call this, and each reads the file.
    """
    with torch.no_grad():
        _load.load(_find_tables(model, names), path)


def read_tables(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The `[rows, dim]` values of each table, by name or else by number, on the CPU. Quantized ones come as FP32."""
    return _load.read(path)
