"""Allocates the weights and each optimizer state, through the two functions that frameworks replace.

They are looked up in the public module at each use. TorchEasyRec, for one, chooses Adagrad's first sums in that way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import EmbeddingLocation, SplitState
from ..tbe.config import INT8_EMB_ROW_DIM_OFFSET
from .buffers import Buffer, description
from .storage import Placement, Spec, SplitTensor, Storage


def construct_split_state(
    embedding_specs: list[Spec],
    rowwise: bool,
    cacheable: bool,
    precision: SparseType = SparseType.FP32,
    int8_emb_row_dim_offset: int = INT8_EMB_ROW_DIM_OFFSET,
    placement: EmbeddingLocation | None = None,
) -> SplitState:
    """Divides the tables' weights, or one state of theirs, among the buffers `_dev`, `_host` and `_uvm`."""
    locations = [EmbeddingLocation(spec[2] if placement is None else placement) for spec in embedding_specs]
    if rowwise or not cacheable:
        locations = Placement(locations).of_state(rowwise)
    padding = int8_emb_row_dim_offset if precision == SparseType.INT8 else 0
    shapes: list[tuple[int, ...]] = [(rows, 1 if rowwise else dim + padding) for rows, dim, _, _ in embedding_specs]
    return SplitTensor("state", torch.float32, shapes, locations).split_state()


def apply_split_helper(
    persistent_state_fn: Callable[[str, Tensor], None],
    set_attr_fn: Callable[[str, Any], None],
    current_device: torch.device,
    use_cpu: bool,
    feature_table_map: list[int],
    split: SplitState,
    prefix: str,
    dtype: torch.dtype,
    enforce_hbm: bool = False,
    make_dev_param: bool = False,
    dev_reshape: tuple[int, ...] | None = None,
    uvm_tensors_log: list[str] | None = None,
    uvm_host_mapped: bool = False,
    make_persistent: bool = False,
    preallocated_host_buffer: Tensor | None = None,
) -> None:
    """Makes the tensors of `split` as zeros. Buffers go to `persistent_state_fn`, and the rest to `set_attr_fn`.

    Host memory is always pinned and mapped, whatever `uvm_host_mapped` says.
    """
    device = torch.device(current_device)
    if use_cpu and split.uvm_size:
        raise ValueError(f"`split.uvm_size` must be 0 under `use_cpu`, but is {split.uvm_size}")
    set_attr_fn(f"{prefix}_physical_placements", split.placements)
    set_attr_fn(f"{prefix}_physical_offsets", split.offsets)
    for buffer in (
        description(f"{prefix}_offsets", [split.offsets[t] for t in feature_table_map]),
        description(f"{prefix}_placements", [int(split.placements[t]) for t in feature_table_map], torch.int32),
    ):
        persistent_state_fn(buffer.name, buffer.new(device))

    def hand_over(name: str, tensor: Tensor, is_parameter: bool) -> None:
        if is_parameter:
            set_attr_fn(name, Parameter(tensor))
        else:
            persistent_state_fn(name, tensor)

    dev = Buffer(f"{prefix}_dev", dev_reshape if dev_reshape and split.dev_size else [split.dev_size], dtype)
    hand_over(dev.name, dev.new(device), make_dev_param)

    host = Buffer(f"{prefix}_host", [split.host_size], dtype)
    in_host = host.new(device) if preallocated_host_buffer is None else preallocated_host_buffer
    _check("`preallocated_host_buffer`", in_host, host, device)
    hand_over(host.name, in_host, split.host_size > 0 and dtype.is_floating_point and not make_persistent)

    uvm = Buffer(f"{prefix}_uvm", [split.uvm_size], dtype, in_host=not enforce_hbm)
    persistent_state_fn(uvm.name, uvm.new(device))
    if uvm_tensors_log is not None:
        uvm_tensors_log.extend([host.name] if split.host_size else [])
        uvm_tensors_log.extend([uvm.name] if split.uvm_size and uvm.in_host else [])


def _check(subject: str, tensor: Tensor, buffer: Buffer, device: torch.device) -> None:
    expected = (list(buffer.shape), buffer.dtype, device.type)
    found = (list(tensor.shape), tensor.dtype, tensor.device.type)
    if found != expected or not tensor.is_contiguous():
        raise ValueError(
            f"{subject} for `{buffer.name}` must be contiguous, with the shape, type and device {expected}, "
            f"but has {found} and the strides {list(tensor.stride())}"
        )


def check_layout(specs: list[Spec], precision: SparseType, storage: Storage) -> None:
    """Refuses a replacement of `construct_split_state` that divides the tables otherwise than the kernels expect."""
    from .. import split_table_batched_embeddings_ops_training as public

    calls: dict[str, dict[str, Any]] = {"weights": {"rowwise": False, "cacheable": True, "precision": precision}}
    for prefix, state in storage.states.items():
        calls[prefix] = {"rowwise": len(state.shapes[0]) == 1, "cacheable": False}
    for prefix, arguments in calls.items():
        found = public.construct_split_state(specs, **arguments)
        if found != (expected := construct_split_state(specs, **arguments)):
            raise NotImplementedError(
                f"`construct_split_state` must give {expected} for `{prefix}`, but gave {found}: "
                "choose locations by `embedding_specs` and `uvm_non_rowwise_momentum`"
            )


def allocate(
    module: Module, storage: Storage, wanted: list[Buffer], device: torch.device, preallocated: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The weights and states among `wanted` of which the module has no values yet, by their buffers' names."""
    by_name = {buffer.name: buffer for buffer in wanted}
    takers = [split.prefix for split in storage.split_tensors() if f"{split.prefix}_host" in split.names]
    if unknown := sorted(preallocated.keys() - takers):
        raise ValueError(f"the keys of `preallocated_host_buffers` must be among {takers}, but one is {unknown[0]!r}")
    made = {}
    for split in storage.split_tensors():
        own = [by_name[name] for name in split.names if name in by_name and by_name[name].is_missing(module)]
        if len(own) < len(split.names):
            continue
        with torch.inference_mode(False):
            tensors = _apply_split(split, storage, device, preallocated.get(split.prefix))
        for buffer in own:
            tensor = tensors[buffer.name].detach()
            flat = Buffer(buffer.name, [split.sizes[buffer.name]], buffer.dtype)
            _check("the result of `apply_split_helper`", tensor, flat, device)
            made[buffer.name] = tensor
    return made


def _apply_split(
    split: SplitTensor, storage: Storage, device: torch.device, preallocated: Tensor | None
) -> dict[str, Any]:
    """Passes only the keywords that it must, since a replacement may have the signature of an older FBGEMM."""
    from .. import split_table_batched_embeddings_ops_training as public

    made: dict[str, Any] = {}
    use_cpu = EmbeddingLocation.HOST in split.locations
    options: dict[str, Any] = {"enforce_hbm": storage.enforces_hbm, "uvm_host_mapped": True}
    if preallocated is not None:
        options["preallocated_host_buffer"] = preallocated
    keep = made.__setitem__
    state = split.split_state()
    public.apply_split_helper(
        keep, keep, device, use_cpu, storage.features, state, split.prefix, split.dtype, **options
    )
    return made
