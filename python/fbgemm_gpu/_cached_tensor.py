"""Tables in host memory whose newest rows may be in a cache on the GPU."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, SupportsIndex

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _host_memory
from ._guarded_tensor import GuardedTensor, guard_data

#: Operators of other libraries may write arguments that their schemas do not mark. These do not.
_READERS = ("aten::", "fbgemm::uvm_", "fbgemm::is_uvm_", "fbgemm::cuda_mem_")


class Cache(Protocol):
    def flush(self, for_host: bool = False) -> None: ...
    def writing(self, for_host: bool = False) -> contextlib.AbstractContextManager[None]: ...
    def add_reader(self, reader: object) -> None: ...


def _cached(values: Iterable[object]) -> list["CachedTensor"]:
    return [leaf for leaf in tree_leaves(list(values)) if isinstance(leaf, CachedTensor)]


def written_arguments(
    function: torch._ops.OpOverload, arguments: tuple[object, ...], keywords: dict[str, object]
) -> Iterator[object]:
    may_write_any = not function.name().startswith(_READERS)
    for position, declared in enumerate(function._schema.arguments):
        if may_write_any or (declared.alias_info is not None and declared.alias_info.is_write):
            yield arguments[position] if position < len(arguments) else keywords.get(declared.name)


def _address(tensor: Tensor) -> int | None:
    return _host_memory.storage_of(tensor).data_ptr() if tensor.layout == torch.strided else None


class CachedTensor(GuardedTensor):
    """It and all its views are always current: a read first flushes the cache, and a write also empties it."""

    _cache: Cache

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def behind(cls, cache: Cache, tensor: Tensor) -> "CachedTensor":
        """The same elements as a tensor of this class."""
        guard_data()
        with torch._C._DisableTorchDispatch(), torch.inference_mode(tensor.is_inference()):
            cached = Tensor._make_subclass(cls, tensor)
        cached._cache = cache
        return cached

    @classmethod
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        keywords = keywords or {}
        if function.overloadpacket is torch.ops.aten.set_ and not isinstance(arguments[0], CachedTensor):
            raise RuntimeError("a plain tensor would not see the rows that are in a table's cache: use `detach()`")
        tensors = _cached([arguments, keywords])
        caches = {_address(tensor): tensor._cache for tensor in tensors}

        def run() -> Any:
            with torch._C._DisableTorchDispatch():
                results = function(*arguments, **keywords)
            return tree_map_only(Tensor, keep_behind_cache, results)

        def keep_behind_cache(result: Tensor) -> Tensor:
            cache = caches.get(_address(result))
            return result if cache is None or isinstance(result, CachedTensor) else CachedTensor.behind(cache, result)

        # Some operators, such as `reshape`, make a view only if they can.
        if function.is_view and _cached([views := run()]):
            return views
        with contextlib.ExitStack() as stack:
            for tensor in _cached(written_arguments(function, arguments, keywords)):
                stack.enter_context(tensor._cache.writing(tensor.is_cpu))
            for tensor in tensors:
                tensor._cache.flush(tensor.is_cpu)
            return run()

    def _shares_guard(self, other: Tensor) -> bool:
        return isinstance(other, CachedTensor) and other._cache is self._cache

    def plain(self) -> Tensor:
        """The same elements, without regard to the cache."""
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return empty.set_(_host_memory.storage_of(self), self.storage_offset(), self.shape, self.stride())

    def current(self) -> Tensor:
        """As `plain`, with the rows that the cache has now."""
        self._cache.flush(self.is_cpu)
        return self.plain()

    def as_subclass(self, cls: Any) -> Any:
        """TorchRec makes a table's parameter in this way."""
        with torch._C._DisableTorchDispatch():
            cached = Tensor.as_subclass(self, _joined(cls))
        cached._cache = self._cache
        return cached

    def untyped_storage(self) -> torch.UntypedStorage:
        """It is current, and takes writes, until the module's next call. So does the memory at `data_ptr`."""
        with self._cache.writing(self.is_cpu):
            return _host_memory.storage_of(self)

    def data_ptr(self) -> int:
        self.untyped_storage()
        return super().data_ptr()

    def tolist(self) -> Any:
        return self.current().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.current().numpy(force=force)
        if self.is_cpu:
            # It shares the tables' memory, and the cache would not see a write to it.
            array.flags.writeable = False
            self._cache.add_reader(array.base)
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.current())

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        """The copy is behind the cache of the module's copy, if the module is copied with it."""
        twin = CachedTensor.behind(copy.deepcopy(self._cache, memo), copy.deepcopy(self.current(), memo))
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A `state_dict` is saved as plain tensors, which any program can load. A parameter goes with its module."""
        from ._pickles import InHostMemory

        if isinstance(self, torch.nn.Parameter):
            return InHostMemory(self).__reduce__()
        return self.current().__reduce_ex__(protocol)


@functools.cache
def _joined(cls: type[Tensor]) -> type[CachedTensor]:
    """A class that is both. It keeps the other's way to copy itself."""
    if issubclass(cls, CachedTensor):
        return cls
    if cls is Tensor:
        return CachedTensor
    own = {"__deepcopy__": vars(cls)["__deepcopy__"]} if "__deepcopy__" in vars(cls) else {}
    return type(cls.__name__, (CachedTensor, cls), own)
