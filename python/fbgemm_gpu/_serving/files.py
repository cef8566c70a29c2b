"""The library's writer and reader of checkpoints. crates/torch/src/python/checkpoints.rs is the other side."""

import os
from typing import Any

import torch
from torch import Tensor

from .._library import Owner, call

Path = str | os.PathLike[str]


class Writer(Owner):
    handle: int

    def __init__(self, path: Path, description: dict[str, Any]) -> None:
        super().__init__(call("checkpoints::create", os.fsencode(path), description))

    def write(self, table: int, rows: Tensor) -> None:
        torch.ops.fbgemm_rs.checkpoint_write(self.handle, table, rows.view(torch.uint8))

    def finish(self) -> None:
        call("checkpoints::finish", self.handle, True)

    def discard(self) -> None:
        """Leaves no file, unless it is finished."""
        call("checkpoints::finish", self.handle, False)


class Checkpoint(Owner):
    """A file that has been verified."""

    handle: int
    plan: dict[str, Any]
    table_names: list[str]

    def __init__(self, path: Path) -> None:
        super().__init__(call("checkpoints::open", os.fsencode(path)))
        vars(self).update(call("checkpoints::describe", self.handle))

    def read(self, table: int, rows: range, as_bytes: bool) -> Tensor:
        like = torch.empty(0, device="cpu")
        read: Tensor = torch.ops.fbgemm_rs.checkpoint_read(self.handle, table, rows.start, rows.stop, as_bytes, like)
        return read
