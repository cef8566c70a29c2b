"""Makes the calls of `cases/genai.py`, with whichever `fbgemm_gpu` is importable."""

import importlib
import sys

import torch
from operators import schemas
from torch.utils._pytree import tree_leaves


def evaluate(name, arguments, keywords):
    """A call's results on the CPU, or its arguments if it has none. A writer of a cache gives both."""
    module, _, function = name.rpartition(".")
    results = getattr(importlib.import_module(module) if module else torch.ops.fbgemm, function)(*arguments, **keywords)
    leaves = tree_leaves([results, arguments] if results is None or "_qkv_" in name else results)
    return [leaf.cpu() for leaf in leaves if isinstance(leaf, torch.Tensor)]


def evaluate_all(calls, operators):
    def attempt(call):
        try:
            return evaluate(*call)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    results = {name: attempt(call) for name, call in calls.items()}
    return results, schemas(operators)


if __name__ == "__main__":
    from triton.runtime import Autotuner

    # FBGEMM would compile and time hundreds of variants of each Triton kernel.
    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, arguments: prune(self, arguments)[:1]
    Autotuner._bench = lambda *arguments, **keywords: [0.0] * 3
    importlib.import_module("fbgemm_gpu.experimental.gen_ai.moe")
    function, given = torch.load(sys.argv[1])
    torch.save(globals()[function](*given), sys.argv[1])
