"""Finds the tables of TorchRec's collections, without importing TorchRec."""

from typing import Any

import torch
from torch import Tensor

from . import modules
from .tables import Table, Tables


def configs_of(module: torch.nn.Module) -> list[Any] | None:
    """The tables' configs, if the module is a collection that holds them itself."""
    for holder, configs in (("embedding_bags", "_embedding_bag_configs"), ("embeddings", "_embedding_configs")):
        if hasattr(module, configs) and (hasattr(module, holder) or hasattr(module, "tbes_configs")):
            return list(getattr(module, configs))
    return None


def _pooling(config: Any) -> str:
    return str(config.pooling.name.lower()) if hasattr(config, "pooling") else "none"


def _shards(name: str, weight: Any) -> list[tuple[Tensor, list[int]]]:
    """This rank's parts of a plain tensor, a `ShardedTensor` or a `DTensor`, with their offsets."""
    if hasattr(weight, "to_local"):
        local = weight.to_local()
        if not hasattr(local, "local_shards"):
            raise NotImplementedError(
                f"table `{name}` is a DTensor that TorchRec has not made, as under `fully_shard`: "
                "pass an unsharded model with its full state"
            )
        # A rank without a shard has an offset all the same.
        return list(zip(local.local_shards(), local.local_offsets(), strict=False))
    if hasattr(weight, "local_shards"):
        return [(shard.tensor, shard.metadata.shard_offsets) for shard in weight.local_shards()]
    return [(weight, [0, 0])]


def _trained(collection: Any, configs: list[Any]) -> list[Table]:
    state = collection.state_dict(keep_vars=True)
    holder = "embedding_bags" if hasattr(collection, "_embedding_bag_configs") else "embeddings"
    tables = []
    for config in configs:
        weight = state[f"{holder}.{config.name}.weight"]
        shards = _shards(config.name, weight)
        # A rank without a shard may not know the type.
        dtype = shards[0][0].dtype if shards else torch.float32
        rows = weight.metadata().size[0] if hasattr(weight, "local_shards") else len(weight)
        table = modules.trained_table(config.name, rows, config.embedding_dim, _pooling(config), dtype)
        table.blocks += [modules.trained_block(tensor, *offsets) for tensor, offsets in shards]
        tables.append(table)
    return tables


def _quantized(collection: Any, configs: list[Any]) -> list[Table]:
    """Even if it is sharded, one process holds all of it."""
    by_name = {config.name: config for config in configs}
    groups = (
        collection.tbes_configs() if hasattr(collection, "tbes_configs") else dict.fromkeys(collection._emb_modules)
    )
    tables: dict[str, Table] = {}
    for module, group in groups.items():
        for t, views in enumerate(module.split_embedding_weights()):
            name, rows, _, kind, _ = module.embedding_specs[t]
            row, column = group.embedding_tables[t].local_metadata.shard_offsets if group else (0, 0)
            config = by_name[name]
            found = modules.quantized_table(module, t, 0, config.embedding_dim, _pooling(config))
            table = tables.setdefault(name, found)
            table.rows = max(table.rows, row + rows)
            table.blocks += modules.quantized_blocks(views, kind, row, column)
    return [tables[config.name] for config in configs]


def of_collection(collection: Any, configs: list[Any]) -> Tables:
    for config in configs:
        if getattr(config, "use_virtual_table", False):
            raise modules.refuse_growing(config.name)
    features = [t for t, config in enumerate(configs) for _ in config.feature_names]
    names = [name for config in configs for name in config.feature_names]
    # A fused collection has the list too, but of modules that train.
    held = getattr(collection, "_emb_modules", ())
    if hasattr(collection, "tbes_configs") or any(hasattr(module, "row_alignment") for module in held):
        return Tables(_quantized(collection, configs), features, names, None, getattr(collection, "row_alignment", 1))
    group = collection._env.process_group if hasattr(collection, "_env") else None
    return Tables(_trained(collection, configs), features, names, group)
