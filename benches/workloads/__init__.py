"""The cases of docs/performance.md. They use only what both packages have, and make their input with plain PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial

from . import edges, genai, models, operators, sweep, tables
from .call import Call

__all__ = ["GROUPS", "Call"]

#: Each takes the device.
GROUPS: dict[str, Callable[[str], Iterator[Call]]] = {
    **{f"train/{name}": partial(tables.training, shape) for name, shape in tables.TRAINING.items()},
    **{f"cache/{name}": partial(tables.training, shape) for name, shape in tables.CACHED.items()},
    **{f"infer/{name}": partial(tables.inference, shape) for name, shape in tables.INFERENCE.items()},
    **{f"model/{name}": model for name, model in models.MODELS.items()},
    "jagged": operators.jagged,
    "sparse": operators.sparse,
    "quantize": operators.quantize,
    "edges": edges.edges,
    **{f"sweep/{name}": partial(sweep.sweep, shape) for name, shape in sweep.SHAPES.items()},
    "gemm": genai.gemm,
    "formats": genai.other_products,
    "attention": genai.attention,
    "kv": genai.kv_cache,
    "moe": genai.moe,
}
