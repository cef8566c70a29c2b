"""Finds all tables of a model, and names them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .._inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from . import collections, modules
from .tables import Tables

_WRAPPED = {"_dmp_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"}


def _own_tables(module: Module) -> Tables | None:
    if isinstance(module, IntNBitTableBatchedEmbeddingBagsCodegen):
        return modules.of_inference(module)
    if (configs := collections.configs_of(module)) is not None:
        return collections.of_collection(module, configs)
    if hasattr(module, "split_embedding_weights") and hasattr(module, "embedding_specs"):
        return modules.of_training(module)
    return None


def _search(module: Module, path: list[str], seen: set[Module]) -> Iterator[tuple[list[str], Tables]]:
    if module in seen:
        return
    seen.add(module)
    # A wrapper may show the attributes of what it wraps. It has no part in the path either, so that a model has the
    # same names however it is sharded.
    is_wrapper = isinstance(module, DistributedDataParallel) or not _WRAPPED.isdisjoint(module._modules)
    if not is_wrapper and (found := _own_tables(module)) is not None:
        yield path, found
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _search(child, path if is_wrapper else [*path, name], seen)


def _name(parts: list[tuple[list[str], Tables]]) -> None:
    """A table that its module does not tell from the others gets its number, and then its module's path."""
    for _, part in parts:
        counts = Counter(table.name for table in part.tables)
        for t, table in enumerate(part.tables):
            if not table.name or counts[table.name] > 1:
                table.name = ".".join(filter(None, [table.name, str(t)]))
    counts = Counter(table.name for _, part in parts for table in part.tables)
    for path, part in parts:
        for table in part.tables:
            if counts[table.name] > 1:
                table.name = ".".join([*path, table.name])


def find_tables(model: Module, names: Sequence[str] | None) -> Tables:
    if not isinstance(model, Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but is a {type(model).__name__}")
    parts = list(_search(model, [], set()))
    _name(parts)
    whole = Tables([], [], [])
    for _, part in parts:
        whole.features += [len(whole.tables) + t for t in part.features]
        whole.tables += part.tables
        whole.feature_names += part.feature_names
        whole.row_alignment = max(whole.row_alignment, part.row_alignment)
        whole.refuses_bad_ids |= part.refuses_bad_ids
        if part.group is not None:
            if whole.group is not None and whole.group is not part.group:
                raise NotImplementedError("`model` is sharded over several process groups: pass each collection alone")
            whole.group = part.group
    if not whole.tables:
        raise ValueError(f"`model` must have a TBE module or a TorchRec collection, but is a {type(model).__name__}")
    if len(whole.feature_names) != len(whole.features):
        whole.feature_names = []
    if names is not None:
        count = len(whole.tables)
        if isinstance(names, str) or not len(names) == len(set(names)) == count:
            raise ValueError(f"`names` must be {count} distinct names, one for each table, but is {names!r}")
        for table, name in zip(whole.tables, names, strict=True):
            table.name = name
    for table in whole.tables:
        if any(block.tensor.is_meta for block in table.blocks):
            raise ValueError(f"table `{table.name}` is on the meta device, and so has no rows")
    return whole
