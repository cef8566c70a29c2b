"""The split module's `state_dict`: what it adds to torch's, and how another layout is followed."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..split_table_batched_embeddings_ops_common import EmbeddingLocation
from . import buffers, table_types
from .progress import ACCUMULATING
from .storage import SUFFIXES, SplitTensor
from .updates import Gradient

if TYPE_CHECKING:
    from .split import SplitTableBatchedEmbeddingBagsCodegen as Module

State = dict[str, Tensor]

#: The key of the word that `progress.py` describes.
_PROGRESS = "bounds_check_warning"
#: The start of the keys of pending gradients, which are there only during an accumulation.
_PENDING = "accumulated_"
#: The keys under which FBGEMM saves its cache.
_CACHE = (
    "cache_hash_size_cumsum",
    "cache_index_table_map",
    "cache_miss_counter",
    "local_uvm_cache_stats",
    "lxu_cache_locking_counter",
    "lxu_cache_state",
    "lxu_cache_weights",
    "lxu_state",
    "uvm_cache_stats",
)


class Refusal(RuntimeError):
    """A checkpoint cannot be loaded, and nothing of it has been."""


def _lost_gradients() -> Refusal:
    return Refusal(
        "the checkpoint was taken during an accumulation, and lacks gradients that were pending: call "
        "`apply_accumulated_gradients` before saving, or save with `torch.save` right after `state_dict`"
    )


def _saves_progress(module: "Module") -> bool:
    accumulates = module.gradient_accumulation_steps > 1 or bool(module._pending())
    return accumulates or module._progress.is_needed(module._optimizer)


def save(module: "Module", state: State, prefix: str) -> None:
    """Complete what torch has put in the dictionary."""
    if _saves_progress(module):
        state[prefix + _PROGRESS] = module._progress.export(module, module._storage, module._optimizer)
    if module._updates is not None and (pending := module._pending()):
        # The tables in the dictionary stay current, and these do not, so they are void once they are out of date.
        lookups = torch.tensor([gradient.lookups for gradient in pending], device="cpu")
        module._updates.on_change(functools.partial(lookups.data.fill_, -1))
        state[f"{prefix}{_PENDING}lookups"] = lookups
        for number, gradient in enumerate(map(Gradient.on_current_stream, pending)):
            state[f"{prefix}{_PENDING}rows_{number}"] = gradient.saved
            state[f"{prefix}{_PENDING}gradient_{number}"] = gradient.values


def _take_pending(state: State, is_accumulating: bool) -> list[Gradient]:
    taken = {key.removeprefix(_PENDING): state.pop(key) for key in list(state) if key.startswith(_PENDING)}
    if not is_accumulating:
        return []
    lookups = taken["lookups"].tolist() if "lookups" in taken else [-1]
    if min(lookups) < 0 or len(taken) != 1 + 2 * len(lookups):
        raise _lost_gradients()
    return [
        Gradient(taken[f"rows_{number}"].clone(), count, taken[f"gradient_{number}"].clone())
        for number, count in enumerate(lookups)
    ]


def _tables_in(state: State, split: SplitTensor, features: list[int]) -> list[Tensor] | None:
    """Each table's part of a checkpoint, if that divides them otherwise than the module does."""
    own = split.descriptions(features)
    found = [state.get(buffer.name) for buffer in own]
    if any(tensor is None or tensor.is_meta for tensor in found):
        return None
    starts, locations = (tensor.tolist() for tensor in found if tensor is not None)
    names = [f"{split.prefix}_{SUFFIXES.get(location)}" for location in locations]
    if (starts, names) == (own[0].values, [split.buffer_of_table[t] for t in features]):
        return None
    by_table = dict(zip(features, zip(names, starts, strict=False), strict=False))
    tables = []
    for t, shape in enumerate(split.shapes):
        name, start = by_table.get(t, ("", -1))
        size = torch.Size(shape).numel()
        if name not in state or not 0 <= start <= state[name].numel() - size:
            raise Refusal(f"the checkpoint places its tables otherwise, and lacks the `{split.prefix}` of table {t}")
        tables.append(state[name].detach().reshape(-1)[start : start + size].view(shape))
    return tables


def _cached_rows(state: State, module: "Module") -> list[tuple[int, Tensor, Tensor]]:
    """The newest rows of a checkpoint of FBGEMM's are in its cache. Returns tables, each with such rows and values."""
    taken = {key: state.pop(key) for key in _CACHE if key in state}
    if not {"lxu_cache_state", "lxu_cache_weights", "cache_hash_size_cumsum"} <= taken.keys():
        return []
    keys = taken["lxu_cache_state"].flatten()
    lines = taken["lxu_cache_weights"]
    found = []
    if keys.is_meta or not lines.numel():
        return []
    # The rows of the cached tables are numbered one after the other. Other tables have a negative first number.
    for t, first in dict(zip(module._plan.features, taken["cache_hash_size_cumsum"].tolist(), strict=False)).items():
        rows, dim = module._plan.shapes[t]
        if first >= 0:
            own = ((keys >= first) & (keys < first + rows)).nonzero().flatten()
            found.append((t, keys[own] - first, lines[own.to(lines.device), :dim]))
    return found


class Loading:
    """A checkpoint that has been checked. Torch loads what `prepare` leaves, and `finish` does the rest."""

    def __init__(self, module: "Module", state: State) -> None:
        """`state` has the module's own keys, without their prefix."""
        storage = module._storage
        features = module._plan.features
        if refusals := buffers.check_tables(storage.table_descriptions(), state, ""):
            raise Refusal(refusals[0])
        own_dtype = storage.weights.dtype
        for name in storage.weights.sizes.keys() & state.keys():
            if state[name].numel() and (state[name].dtype == torch.uint8) != (own_dtype == torch.uint8):
                raise Refusal(
                    f"the checkpoint's `{name}` is of {state[name].dtype} and the module's of {own_dtype}, "
                    "but INT8 rows have a layout of their own"
                )
        self._module = module
        self._state = state
        word = state.get(_PROGRESS)
        self._word = None if word is None or word.is_meta or word.numel() != 1 else int(word)
        self._pending = _take_pending(state, bool((self._word or 0) & ACCUMULATING))
        if self._pending and module._updates is None:
            raise _lost_gradients()
        self._cached = _cached_rows(state, module)
        self._moved = {
            split.prefix: tables
            for split in storage.split_tensors()
            if (tables := _tables_in(state, split, features)) is not None
        }
        self._has_step = "iter" in state

    def prepare(self, assign: bool) -> State:
        """What torch is to load."""
        module = self._module
        state = self._state
        if assign:
            self._move_to_checkpoint()
        for split in module._storage.split_tensors():
            if (tables := self._moved.get(split.prefix)) is not None:
                self._copy(split, tables)
                state.update({name: buffers.find(module, name) for name in split.sizes})
            for buffer in split.descriptions(module._plan.features):
                if buffer.name in state:
                    state[buffer.name] = buffer.new(module.current_device)
        if module._cache is None:
            state["lxu_cache_weights"] = buffers.find(module, "lxu_cache_weights")
        if assign:
            for buffer in module._storage.buffers():
                if buffer.in_host and buffer.name in state and state[buffer.name].shape == tuple(buffer.shape):
                    state[buffer.name] = buffers.find(module, buffer.name).copy_(state[buffer.name].detach())
        if self._word is not None and (_saves_progress(module) or self._pending):
            state[_PROGRESS] = buffers.find(module, _PROGRESS)
        return state

    def _move_to_checkpoint(self) -> None:
        """Bring the module to the checkpoint's device, but for the tensors that it takes from there as they are."""
        module = self._module
        state = self._state
        like = state.get("D_offsets", state.get("placeholder_autograd_tensor"))
        copied = {name for own in module._storage.split_tensors() if own.prefix in self._moved for name in own.sizes}
        taken = {
            buffer.name
            for buffer in module._storage.buffers()
            if not buffer.in_host and buffer.name in state and buffer.name.endswith(("_dev", "_host"))
        }
        module._materialize(module.current_device if like is None else like.device, skip=taken - copied)

    def _copy(self, split: SplitTensor, tables: list[Tensor]) -> None:
        # A loader that fills `state_dict` in place leaves the tables in the module's own buffers.
        own = {Tensor.untyped_storage(buffers.find(self._module, name)).data_ptr() for name in split.names}
        is_own = [Tensor.untyped_storage(table).data_ptr() in own and not table.is_meta for table in tables]
        tables = [table.to("cpu", copy=True) if copy else table for table, copy in zip(tables, is_own, strict=True)]
        for view, table in zip(split.views(self._module), tables, strict=True):
            view.copy_(table)

    def finish(self) -> None:
        module = self._module
        views = module.split_embedding_weights() if self._cached else []
        for t, rows, values in self._cached:
            views[t][rows.to(views[t].device)] = table_types.encode(values.to(views[t].device), views[t].dtype)
        if self._word is not None:
            if module._updates is not None:
                module._updates.replace(module, [gradient.to(module.current_device) for gradient in self._pending])
            if _saves_progress(module):
                buffers.find(module, "_rounding").fill_(self._word)
            module._progress.resume(module, module._storage, module._optimizer)
        if self._has_step:
            module._progress.given_step = module._progress.given_step or 0


def check_filled(module: "Module") -> None:
    """Take in a checkpoint that a loader has written to the tensors of `state_dict`, with no `load_state_dict`."""
    storage = module._storage
    features = module._plan.features
    own = {name: tensor for name, tensor in module._buffers.items() if tensor is not None}
    if refusals := buffers.check_tables(storage.table_descriptions(), own, ""):
        raise Refusal(refusals[0])
    for split in storage.split_tensors():
        offsets, placements = split.descriptions(features)
        names = [SUFFIXES.get(location) for location in own[placements.name].tolist()]
        is_own = names == [SUFFIXES[EmbeddingLocation(location)] for location in placements.values or ()]
        if not is_own or own[offsets.name].tolist() != offsets.values:
            raise Refusal("the checkpoint places its tables otherwise: pass the dictionary to `load_state_dict`")
    if int(own["_rounding" if _saves_progress(module) else _PROGRESS]) & ACCUMULATING:
        if not module._pending():
            raise _lost_gradients()
    elif module._updates is not None:
        module._updates.replace(module, [])
    module._progress.resume(module, storage, module._optimizer)
