"""A table in a store, seen as a tensor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...._guarded_tensor import guard_data
from .._read_only import ReadOnly, WithoutMemory, read_only_array, refuse_writes
from .._rows import Rows

__all__ = ["PartiallyMaterializedTensor"]

_aten = torch.ops.aten


def _unless_parameter(convert: Callable[..., Any]) -> Any:
    def method(self: Tensor, *arguments: Any, **options: Any) -> Any:
        """As in FBGEMM, a parameter stays in its store when the model around it moves or is cast."""
        stays = isinstance(self, torch.nn.Parameter) and not options.get("copy")
        return self if stays else convert(self, *arguments, **options)

    return method


class PartiallyMaterializedTensor(WithoutMemory):
    """A tensor on the CPU whose rows are read and written when they are needed, so it may be larger than RAM.

    Slices, `narrow` and `detach` are such views too, and `copy_` works in chunks in both directions. Any other
    operation reads all of the view first, and any other write raises. Like any view, it shows the table as it is now.
    """

    wrapped: Rows
    is_virtual: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, wrapped: Rows, is_virtual: bool = False) -> "PartiallyMaterializedTensor":
        guard_data()
        tensor = Tensor._make_wrapper_subclass(cls, wrapped.shape, dtype=wrapped.dtype, device=torch.device("cpu"))
        tensor.wrapped = wrapped
        tensor.is_virtual = is_virtual
        return tensor

    def __init__(self, wrapped: Rows, is_virtual: bool = False) -> None:
        pass

    def _shares_guard(self, other: Tensor) -> bool:
        return isinstance(other, PartiallyMaterializedTensor) and other.wrapped is self.wrapped

    to = _unless_parameter(Tensor.to)
    cuda = _unless_parameter(Tensor.cuda)
    half = _unless_parameter(Tensor.half)
    bfloat16 = _unless_parameter(Tensor.bfloat16)
    float = _unless_parameter(Tensor.float)
    double = _unless_parameter(Tensor.double)

    def full_tensor(self) -> Tensor:
        return self.wrapped.read()

    def get_weights_by_ids(self, ids: Tensor) -> Tensor:
        """The ids count across all ranks, as in checkpoints, whatever rows this view has."""
        return self.wrapped.get_weights_by_ids(ids)

    def set_weights_and_ids(self, weights: Tensor, ids: Tensor) -> None:
        self.wrapped.set_weights_and_ids(weights, ids)

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self.full_tensor())

    def tolist(self) -> list[Any]:
        return self.full_tensor().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"PartiallyMaterializedTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: object) -> "PartiallyMaterializedTensor":
        """A copy, which takes RAM only once the store or the copy changes: TorchRec copies a table to describe it."""
        return PartiallyMaterializedTensor(self.wrapped.copy(), self.is_virtual)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        function: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        first = args[0] if args else None
        if function is _aten.is_pinned.default:
            return False
        if function is _aten.copy_.default and not isinstance(first, ReadOnly):
            return _copy(first, args[1])
        if isinstance(first, cls):
            same_shape = function is _aten.view.default and _meta(first).view(args[1]).shape == first.shape
            if same_shape or function in (_aten.detach.default, _aten.alias.default):
                return cls(first.wrapped, first.is_virtual)
            if function is _aten.slice.Tensor:
                dim, start, stop, step = (*args[1:], *(0, None, None, 1)[len(args) - 1 :])  # type: ignore[misc]
                if step == 1:
                    return cls(first.wrapped.sliced(dim % first.dim(), slice(start, stop)), first.is_virtual)
            if function is _aten.select.int and args[1] % first.dim() == 0 and -len(first) <= args[2] < len(first):
                row = args[2] % len(first)
                return ReadOnly(first.wrapped.sliced(0, slice(row, row + 1)).read()[0])
        refuse_writes(cls, function, args, kwargs or {})
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.full_tensor(), (args, kwargs or {}))
        results = function(*args, **kwargs)
        return tree_map_only(Tensor, ReadOnly, results) if function.is_view else results


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _copy(target: Any, source: Any) -> Tensor:
    stored = [
        tensor.wrapped if isinstance(tensor, PartiallyMaterializedTensor) else None for tensor in (target, source)
    ]
    if source.shape != target.shape:
        source = (stored[1].read() if stored[1] else source).expand(target.shape)
        stored[1] = None
    to, rows = stored
    if to and rows and all(getattr(to, field.name) is getattr(rows, field.name) for field in dataclasses.fields(to)):
        return target  # type: ignore[no-any-return]
    # Chunk by chunk, a copy within one table would read rows that it has already written.
    is_within = to and rows and (to.store, to.table, to.slot) == (rows.store, rows.table, rows.slot)
    chunked = None if is_within or not target.numel() else to or rows
    for chunk in chunked.chunks() if chunked else [slice(None)]:
        values = rows.sliced(0, chunk).read() if rows else source[chunk]
        if to:
            to.sliced(0, chunk).write(values)
        else:
            target[chunk].copy_(values)
    return target  # type: ignore[no-any-return]
