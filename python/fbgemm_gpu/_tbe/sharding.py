"""Tells training modules of the checkpoints that TorchRec takes and loads through their views."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.nn import Module, ModuleDict
from torch.nn.modules.module import register_module_module_registration_hook

from .updates import Updates

#: Where a sharded module puts its tables, once it has made their modules.
_TABLES = ("embeddings", "embedding_bags")


def holds_tables(name: str, child: object) -> bool:
    return name in _TABLES and isinstance(child, ModuleDict)


def kernels(sharded: Module) -> Iterator[tuple[Any, Any]]:
    """TorchRec's wrappers of tables with a fused optimizer, with their modules."""
    for lookup in vars(sharded).get("_lookups", ()):
        for kernel in lookup.modules() if isinstance(lookup, Module) else ():
            module = kernel._modules.get("_emb_module")
            if isinstance(getattr(module, "_updates", None), Updates):
                yield kernel, module


@functools.cache
def watch_checkpoints() -> None:
    register_module_module_registration_hook(_add_hooks)


def _add_hooks(sharded: Module, name: str, child: object) -> None:
    if holds_tables(name, child) and any(kernels(sharded)):
        sharded.register_state_dict_pre_hook(_refuse_pending)
        sharded.register_load_state_dict_pre_hook(_drop_pending)
        for _kernel, module in kernels(sharded):
            if hasattr(module, "_progress"):
                module._progress.is_sharded = True


def _refuse_pending(sharded: Module, prefix: str, keep_vars: bool) -> None:
    """Tracers and exporters, which ask with `keep_vars`, make no checkpoint."""
    if not keep_vars and any(module._updates.pending for _, module in kernels(sharded)):
        raise RuntimeError(
            "TorchRec's checkpoint cannot hold pending gradients: save it after an update, or first call "
            "`apply_accumulated_gradients` on each module of tables"
        )


def _drop_pending(sharded: Module, *_: object) -> None:
    for _kernel, module in kernels(sharded):
        module._updates.replace(module, [])
