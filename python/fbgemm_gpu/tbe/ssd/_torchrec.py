"""Has TorchRec's `state_dict` and `load_state_dict` carry the rows of virtual tables, and their optimizer state.

TorchRec leaves that to a checkpointer outside it, and reports no error without one. A model drops those rows from a
dictionary that it loads, and saves them as they were listed after its last lookup. An optimizer saves the state of the
rows that existed when it was made. So sharded modules get two hooks of ours, which come before their own, and each
optimizer state becomes an object that saves and loads itself.
"""

import copy
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from ..._tbe.sharding import holds_tables, kernels
from ._views import ORDER, SavedTable, StoredViews


@functools.cache
def watch_sharding() -> None:
    register_module_module_registration_hook(_add_hooks)


def _add_hooks(sharded: torch.nn.Module, name: str, child: object) -> None:
    if not holds_tables(name, child):
        return
    for kernel, module in kernels(sharded):
        if isinstance(module, StoredViews):
            _complete(kernel, module)
    if any(_kernels(sharded)):
        sharded.register_state_dict_pre_hook(_list_anew)
        sharded.register_load_state_dict_pre_hook(functools.partial(_load, name))
        for kernel, module in _kernels(sharded):
            _replace_states(kernel, module)


def _complete(kernel: Any, module: Any) -> None:
    # Without this method, TorchRec's combined optimizer passes over the module in silence.
    kernel.fused_optimizer.set_optimizer_step = module.set_optimizer_step
    if module._store.directory is not None and not module.kv_zch_params:
        tables = kernel.config.embedding_tables
        module._store.directory.place([list(table.local_metadata.shard_offsets) for table in tables])


def _kernels(sharded: torch.nn.Module) -> Iterator[tuple[Any, StoredViews]]:
    """TorchRec's wrappers of growing tables, with their modules."""
    for kernel, module in kernels(sharded):
        if isinstance(module, StoredViews) and module.kv_zch_params:
            yield kernel, module


def _list_anew(sharded: torch.nn.Module, *_: object) -> None:
    for kernel, module in _kernels(sharded):
        module._is_being_sharded = False
        kernel._split_weights_res = None
        kernel.fused_optimizer.set_sharded_embedding_weight_ids(None)


def is_sharded(value: Any) -> bool:
    return hasattr(type(value), "local_shards")


def _local(value: Any) -> Tensor:
    tensor: Tensor = value.local_shards()[0].tensor if is_sharded(value) else value
    return tensor


def _saved_table(module: StoredViews, table: int, state: dict[str, Any], key: str) -> SavedTable:
    if f"{key}.weight_id" not in state:
        raise ValueError(f"the rows of the virtual table `{key}.weight` cannot be loaded without `{key}.weight_id`")
    all_ids = state[f"{key}.weight_id"]
    ids = _local(all_ids).reshape(-1).cpu()
    weights = _local(state[f"{key}.weight"])
    histories = _local(state.get(f"{key}.metadata", torch.zeros_like(ids))).reshape(-1).cpu()
    _, dim = module._plan.stored_shapes[table]
    if (ids.dtype, histories.shape, list(weights.shape)) != (torch.int64, ids.shape, [len(ids), dim]):
        raise ValueError(
            f"`{key}` must have int64 ids, with a row of {dim} and one of metadata for each, but has {len(ids)} ids of "
            f"{ids.dtype}, the rows {list(weights.shape)} and {len(histories)} of metadata"
        )
    if is_sharded(all_ids):
        return SavedTable(ids, weights, histories)
    if module._is_whole(table):
        return SavedTable(ids, weights, histories, torch.ones_like(ids, dtype=torch.bool))
    # As for its other tables, a rank takes its own part of a plain tensor.
    first, buckets, size = module._buckets(table)
    own = (ids >= first) & (ids - first < buckets * size)
    return SavedTable(ids[own], weights[own], histories[own], own)


def _load(attribute: str, sharded: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    loads = []
    for kernel, module in _kernels(sharded):
        keys = [f"{prefix}{attribute}.{name}" for name in module.table_names or ()]
        # TorchRec raises if one is missing.
        if all(f"{key}.weight" in state for key in keys):
            loads.append((kernel, module, [_saved_table(module, t, state, key) for t, key in enumerate(keys)]))
    _list_anew(sharded)
    for kernel, module, tables in loads:
        module._load_weights(tables)
        for states in kernel.fused_optimizer.state.values():
            for own in states.values():
                if isinstance(own, _State):
                    own.follow(tables)


class _State:
    """One slot of a table's optimizer state, for the rows that exist, by ascending id."""

    def __init__(self, kernel: Any, module: StoredViews, table: int, slot: str) -> None:
        self._config = kernel.config.embedding_tables[table]
        self._group = kernel._pg
        self._module = module
        self._table = table
        self._slot = slot
        #: After a load of the rows of all ranks: their number, and where among them this rank's are.
        self._part: tuple[int, Tensor] | None = None

    def follow(self, tables: list[SavedTable]) -> None:
        """Expect a state for the same rows, in the same order, as the model has loaded."""
        saved = tables[self._table]
        self._part = None
        if saved.is_own is not None:
            positions = saved.is_own.nonzero().flatten()
            self._part = len(saved.is_own), positions if self._module._staged else positions[saved.ids.argsort()]

    def _view(self) -> Tensor:
        self._module._is_being_sharded = False
        return self._module._current_states(self._table)[self._slot]

    def state_dict(self) -> Any:
        from torchrec.distributed.embedding_kernel import create_virtual_sharded_tensors

        config = copy.deepcopy(self._config)
        config.local_metadata.placement._device = torch.device("cpu")
        return create_virtual_sharded_tensors([config], [self._view()], self._group)[0]

    def load_state_dict(self, saved: Any) -> None:
        values = _local(saved)
        if self._part is not None and not is_sharded(saved):
            rows, positions = self._part
            values = values[positions] if len(values) == rows else values
        view = self._view()
        name = f"{self._config.name}.{self._slot}"
        if len(view) and not len(values):
            warnings.warn(f"the checkpoint has no rows of `{name}`, so that state stays as it is", stacklevel=2)
        elif values.shape != view.shape:
            raise ValueError(
                f"`{name}` must have the shape {list(view.shape)} of its table's rows, but has {list(values.shape)}: "
                f"{ORDER}"
            )
        else:
            self._module._load_state(self._table, view, values)
            self._part = None


def _replace_states(kernel: Any, module: StoredViews) -> None:
    for table, name in enumerate(module.table_names or ()):
        for slot, _, _ in module._optimizer.states:
            for states in kernel.fused_optimizer.state.values():
                if f"{name}.{slot}" in states:
                    states[f"{name}.{slot}"] = _State(kernel, module, table, slot)
