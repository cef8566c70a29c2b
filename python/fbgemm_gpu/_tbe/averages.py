"""The moving average and the ensemble of a split module, with other settings than its own."""

import copy
from typing import TYPE_CHECKING, Any

import torch

from .buffers import find, find_all
from .progress import AVERAGED
from .storage import Storage

if TYPE_CHECKING:
    from .split import SplitTableBatchedEmbeddingBagsCodegen as Module


def average_now(module: "Module", settings: dict[str, Any]) -> None:
    """Do what these settings make due at the step of the last update. The module's own schedule is not affected."""
    optimizer = copy.copy(module._optimizer)
    optimizer.__setstate__({"settings": {**optimizer.settings, **settings}})
    step = Storage(module._plan, module._placement, optimizer, True).step()
    source = module._source()
    names = module._storage.updated(source)
    # The operator works for the coming step, and once.
    stand_ins = {"iter": find(module, "iter") - 1, "_rounding": find(module, "_rounding") & ~AVERAGED}
    state = [stand_ins[name] if name in stand_ins else find(module, name) for name in names]
    numbers = find_all(module, ["learning_rate_tensor", "_hyper_parameters"])
    torch.ops.fbgemm_rs.tbe_average(step.handle, state, *numbers, source)
    if module.current_device.type == "cuda":
        # The kernels read the description, which goes with `step`.
        torch.cuda.current_stream(module.current_device).synchronize()
