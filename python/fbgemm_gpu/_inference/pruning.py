"""The indices of pruned tables, and updates of rows by those."""

import contextlib
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..split_table_batched_embeddings_ops_common import round_up
from .tables import QuantizedTables

_ARRAY = "index_remappings_array"
_HASH_TABLE = "index_remapping_hash_table"


class PrunedTables(QuantizedTables):
    """A hash map on the CPU stays out of `state_dict`, as in FBGEMM."""

    index_remappings_array: Tensor
    index_remappings_array_offsets: Tensor
    index_remapping_hash_table: Tensor
    index_remapping_hash_table_offsets: Tensor
    original_rows_per_table: Tensor

    def _clear_remapping(self, dtype: torch.dtype) -> None:
        self.indices_dtype = dtype
        for name in (_ARRAY, _HASH_TABLE):
            self.register_buffer(f"{name}_offsets", self._list([]))
            self.register_buffer(name, self._list([], dtype))
        self.register_buffer("original_rows_per_table", self._list([]))
        self._host_map = self._list([], dtype)
        self._host_map_offsets = self._list([])

    def _remapping(self) -> tuple[Tensor, Tensor, bool]:
        """The entries, which are empty without pruning, each table's part of them, and whether they are hashed."""
        if self._host_map.numel() > 0:
            return self._host_map, self._host_map_offsets, True
        if self.index_remapping_hash_table.numel() > 0:
            return self.index_remapping_hash_table, self.index_remapping_hash_table_offsets, True
        return self.index_remappings_array, self.index_remappings_array_offsets, False

    def _checked_map(self, table: int, given: Tensor) -> Tensor:
        """A table's remapping as a list of int64 on the CPU."""
        given = given.flatten().cpu()
        own = given.long()
        last = self._rows[table] - 1
        if own.numel() > 0 and (int(own.min()) < -1 or int(own.max()) > last or bool((own != given).any())):
            found = f"from {given.min().item()} to {given.max().item()}"
            raise ValueError(f"`index_remapping[{table}]` must be integers from -1 to {last}, but is {found}")
        return own

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """Each table gets `None`, or the row that each of its original indices has now, with -1 for a pruned one."""
        specs = self.embedding_specs
        dtype = self.indices_dtype
        if len(index_remapping) not in (0, len(specs)):
            raise ValueError(f"`index_remapping` must be {len(specs)} long, but is {len(index_remapping)} long")
        if not (use_array_for_index_remapping or pruning_hash_load_factor > 0):
            raise ValueError(f"`pruning_hash_load_factor` must be above 0, but is {pruning_hash_load_factor}")
        load_factor = min(pruning_hash_load_factor, 1.0)
        given = list(index_remapping) or [None] * len(specs)
        maps = [torch.empty(0, device="cpu") if own is None else own for own in given]
        maps = [self._checked_map(t, own) for t, own in enumerate(maps)]

        entries = torch.cat(maps).to(dtype)
        offsets = torch.tensor([0, *accumulate(map(len, maps))], device="cpu")
        if not use_array_for_index_remapping:
            kept = [
                max(spec[1], int((own >= 0).sum()), 1) if len(own) else 0 for own, spec in zip(maps, specs, strict=True)
            ]
            slots = torch.tensor([0, *accumulate(round_up(int(n / load_factor), 32) for n in kept)], device="cpu")
            indices = torch.cat([torch.arange(len(own), dtype=dtype, device="cpu") for own in maps])
            table = torch.full((int(slots[-1]), 2), -1, dtype=dtype, device="cpu")
            torch.ops.fbgemm.pruned_hashmap_insert(indices, entries, offsets, table, slots)
            entries = table
            offsets = slots

        original_rows = self._list([len(maps[t]) or specs[t][1] for t in self.feature_table_map])
        self._store_remapping(entries, offsets, not use_array_for_index_remapping, original_rows)

    def _store_remapping(self, entries: Tensor, offsets: Tensor, hashed: bool, original_rows: Tensor) -> None:
        self._clear_remapping(self.indices_dtype)
        name = _ARRAY
        if hashed:
            name = "_host_map" if self.use_cpu else _HASH_TABLE
        for own, value in ((name, entries), (f"{name}_offsets", offsets), ("original_rows_per_table", original_rows)):
            if not value.is_meta:
                setattr(self, own, value.to(self.current_device))

    def _checked_update(self, table: int, rows: list[int], data: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """The distinct rows, and their padded bytes, on the tables' device. Of equal rows the last counts."""
        size = self._row_bytes(table)
        is_matrix = data.dtype == torch.uint8 and data.dim() == 2 and data.size(0) == len(rows)
        if not (is_matrix and self._used_bytes[table] <= data.size(1) and data.size(1) <= size):
            found = f"{data.dtype} ({', '.join([str(extent) for extent in data.shape])})"
            raise ValueError(f"`update_weights` must be uint8 ({len(rows)}, {size}), but is {found}")
        if min(rows) < 0 or max(rows) >= limit:
            found = f"from {min(rows)} to {max(rows)}"
            raise ValueError(f"`update_row_indices` must be from 0 to {limit - 1}, but are {found}")
        last = {row: position for position, row in enumerate(rows)}
        if len(last) < len(rows):
            data = data[torch.tensor(list(last.values()), device=data.device)]
        if data.size(1) < size:
            data = torch.constant_pad_nd(data, [0, size - data.size(1)])
        return self._list(list(last.keys())), data.to(self.current_device)

    def _update(self, updates: Iterable[tuple[int, Sequence[int], Tensor]], remap: bool) -> None:
        """Each update is a table, its rows and their bytes. All are checked before any is made."""
        entries, offsets, hashed = self._remapping()
        remap = remap and entries.numel() > 0
        ready = []
        original_rows = self.original_rows_per_table.tolist() if remap else []
        limits = dict(zip(self.feature_table_map, original_rows, strict=False))
        for given, rows, data in updates:
            table = int(given)
            self._row_bytes(table)
            if len(rows) == 0:
                continue
            limit = limits.get(table, self._rows[table])
            indices, data = self._checked_update(table, list(map(int, rows)), data, limit)
            if remap:
                tables = torch.full_like(indices, table)
                indices = torch.ops.fbgemm_rs.tbe_remap_rows(indices, tables, entries, offsets, hashed)
            ready.append((table, indices, data))
        with self._cache.writing() if self._is_cached() else contextlib.nullcontext():
            for table, indices, data in ready:
                torch.ops.fbgemm_rs.tbe_update_rows(self._table(table), indices, data)

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        """Replace a row of each listed table by the next bytes of a flat tensor. Rows count as before pruning."""
        self._update(self._by_table(update_table_indices, update_row_indices, update_weights), remap=True)

    def _by_table(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> list[tuple[int, Sequence[int], Tensor]]:
        starts = [0, *accumulate(map(self._row_bytes, update_table_indices))]
        flat = update_weights.flatten()
        if len(flat) < starts[-1]:
            raise ValueError(f"`update_weights` must have {starts[-1]} bytes, but has {len(flat)}")
        by_table: dict[int, dict[int, int]] = {}
        for table, row, start in zip(update_table_indices, update_row_indices, starts[:-1], strict=True):
            by_table.setdefault(int(table), {})[int(row)] = start
        windows = {table: flat.unfold(0, self._row_bytes(table), 1) for table in by_table}
        return [(t, list(rows), windows[t][list(rows.values())]) for t, rows in by_table.items()]
