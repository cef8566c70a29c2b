"""Values that were read from a store, in a form that looks like a view of it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._cached_tensor import written_arguments
from ..._guarded_tensor import GuardedTensor


def refuse_writes(kind: type[Tensor], function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if any(isinstance(leaf, kind) for leaf in tree_leaves(list(written_arguments(function, arguments, keywords)))):
        raise NotImplementedError(
            "a table in a store can be changed only with `copy_`, on a range of its rows and columns, "
            f"and not with {function} on this view"
        )


def read_only_array(values: Tensor) -> Any:
    array = values.numpy()
    array.flags.writeable = False
    return array


class WithoutMemory(GuardedTensor):
    """Its values are elsewhere, so it can neither take another tensor's memory nor share its own."""

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        # `Module.to` assigns each parameter to itself.
        if not self._shares_guard(values):
            raise NotImplementedError("a table in a store can be changed only with `copy_`, and not by setting `data`")

    def share_memory_(self) -> Tensor:
        raise NotImplementedError("a table in a store cannot be moved to shared memory: share a `clone()`")


class ReadOnly(WithoutMemory):
    """A write to it would be lost, and so raises."""

    values_read: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, values: Tensor) -> "ReadOnly":
        tensor = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        tensor.values_read = values
        return tensor

    def __init__(self, values: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        refuse_writes(cls, function, arguments, keywords or {})
        arguments, keywords = tree_map_only(cls, lambda tensor: tensor.values_read, (arguments, keywords or {}))
        results = function(*arguments, **keywords)
        return tree_map_only(Tensor, cls, results) if function.is_view else results

    def _shares_guard(self, other: Tensor) -> bool:
        return isinstance(other, ReadOnly) and other.values_read is self.values_read

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self.values_read)

    def tolist(self) -> Any:
        return self.values_read.tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.values_read)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.values_read.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_read.__reduce_ex__(protocol)
