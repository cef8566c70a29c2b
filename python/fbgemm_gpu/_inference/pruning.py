"""The indices of pruned tables, and updates of rows by those."""

import contextlib
from collections.abc import Sequence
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

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        self.set_index_remappings(index_remapping)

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
        if not 0 < pruning_hash_load_factor <= 1:
            raise ValueError(
                f"`pruning_hash_load_factor` must be above 0 and at most 1, but is {pruning_hash_load_factor}"
            )
        given = list(index_remapping) or [None] * len(specs)
        maps = [
            torch.empty(0, dtype=torch.int64, device="cpu") if own is None else own.flatten().cpu() for own in given
        ]
        for t, (own, spec) in enumerate(zip(maps, specs, strict=True)):
            if own.is_floating_point() or (len(own) and not -1 <= int(own.min()) <= int(own.max()) < spec[1]):
                found = f"{own.dtype} from {own.min()} to {own.max()}"
                raise ValueError(f"`index_remapping[{t}]` must be integers from -1 to {spec[1] - 1}, but is {found}")

        entries = torch.cat(maps).to(dtype)
        offsets = torch.tensor([0, *accumulate(map(len, maps))], device="cpu")
        if not use_array_for_index_remapping:
            kept = [
                max(spec[1], int((own >= 0).sum()), 1) if len(own) else 0 for own, spec in zip(maps, specs, strict=True)
            ]
            slots = torch.tensor(
                [0, *accumulate(round_up(int(n / pruning_hash_load_factor), 32) for n in kept)], device="cpu"
            )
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

    def _update(self, updates: list[tuple[int, Sequence[int], Tensor]], remap: bool) -> None:
        """Each update is a table, its rows and their bytes. All are checked before any is made."""
        entries, offsets, hashed = self._remapping()
        remap = remap and entries.numel() > 0
        ready = []
        original_rows = self.original_rows_per_table.tolist() if remap else []
        limits = dict(zip(self.feature_table_map, original_rows, strict=False))
        for table, rows, data in updates:
            shape = (len(rows), self._row_bytes(table))
            if len(rows) and (data.dtype, tuple(data.shape)) != (torch.uint8, shape):
                raise ValueError(f"`update_weights` must be uint8 {shape}, but is {data.dtype} {tuple(data.shape)}")
            limit = limits.get(table, self.embedding_specs[table][1])
            # Of equal rows the last counts.
            last = {int(row): position for position, row in enumerate(rows)}
            if last and not 0 <= min(last) <= max(last) < limit:
                raise ValueError(
                    f"`update_row_indices` must be from 0 to {limit - 1}, but are from {min(last)} to {max(last)}"
                )
            if last:
                indices = self._list(list(last))
                data = data if len(last) == len(rows) else data[list(last.values())]
                if remap:
                    indices = torch.ops.fbgemm_rs.tbe_remap_rows(
                        indices, torch.full_like(indices, table), entries, offsets, hashed
                    )
                ready.append((table, indices, data.to(self.current_device)))
        with self._cache.writing() if self._is_cached() else contextlib.nullcontext():
            for table, indices, data in ready:
                torch.ops.fbgemm_rs.tbe_update_rows(self._table(table), indices, data)

    def embedding_inplace_update(
        self, update_table_indices: list[int], update_row_indices: list[list[int]], update_weights: list[Tensor]
    ) -> None:
        """For each listed table, replace stored rows by `[rows, row bytes]`, padding included."""
        self._update(list(zip(update_table_indices, update_row_indices, update_weights, strict=True)), remap=False)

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
            by_table.setdefault(table, {})[row] = start
        windows = {table: flat.unfold(0, self._row_bytes(table), 1) for table in by_table}
        return [(t, list(rows), windows[t][list(rows.values())]) for t, rows in by_table.items()]
