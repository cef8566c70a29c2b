"""Brings pickles of split modules from format 1 to format 2. They name this module and its two hooks."""

import dataclasses
from typing import TYPE_CHECKING

from .._row_cache import RowCache
from .progress import AVERAGED, Progress
from .storage import Storage
from .updates import Gradient, Updates

if TYPE_CHECKING:
    from .split import SplitTableBatchedEmbeddingBagsCodegen as Split


def _flush(*arguments: object) -> None:
    raise RuntimeError("this hook of format 1 should have been removed when its module was unpickled")


_forget = _flush


def upgrade(module: "Split") -> None:
    old = vars(module)
    for hooks in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is _flush]:
            del hooks[key]
    is_fused = old.pop("_fused")
    for name in ("_locations", "_weights_name", "_state_names", "_slot_names"):
        del old[name]

    # One table in host memory took the state of all there.
    placement = module._placement
    module._placement = dataclasses.replace(placement, state_in_host=placement.state_in_host or placement.uses_host)
    if module._cache is not None:
        by_table = len(module.get_table_wise_cache_miss()) > 0
        placements = Storage(module._plan, module._placement, module._optimizer, is_fused).table_placements()
        options = dataclasses.replace(module._cache.options, by_table=by_table)
        module._cache = RowCache(placements, module._plan.table_dtype, options)

    # The buffer had a seed before the counter.
    module._rounding = module._rounding[1:]
    first_counter = module._optimizer.first_counter(module._plan.fingerprint, module._plan.table_dtype)
    module._progress = Progress(old.pop("_learning_rate"), first_counter)
    module._updates = Updates() if is_fused else None
    pending = [Gradient(*gradient) for gradient in old.pop("_pending")]
    if module._updates is not None:
        module._updates.replace(module, pending)
    # A step was counted by its first forward call.
    if old.pop("_step_is_open"):
        module.iter -= 1
        module._progress.mark(module, AVERAGED, module._optimizer.averages)
