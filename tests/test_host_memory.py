"""The operators on managed and mapped memory, as far as they go without a GPU. `test_cache.py` has the rest."""

import gc

import pytest
import torch
from fbgemm_gpu import _host_memory, _native

ops = torch.ops.fbgemm


def test_an_alias_shares_the_memory_and_keeps_it_alive(emulator):
    memory = _native.HostMemory.allocate(0, 96, False, True)
    address, tensor = memory.address, _host_memory.tensor_on(memory, torch.int32, torch.device("cpu")).view(6, 4)
    alias, clone = ops.uvm_to_cpu(tensor[1:, 3]), ops.uvm_to_cpu_clone(tensor[1:, 3])
    tensor += torch.arange(24).view(6, 4)
    assert ops.uvm_storage(alias) and ops.uvm_storage(tensor[6:]) and not ops.uvm_storage(clone)
    assert not ops.is_uvm_tensor(alias) and alias.untyped_storage().nbytes() == 96
    del memory, tensor
    gc.collect()
    assert ops.uvm_to_device(alias, clone).tolist() == [7, 11, 15, 19, 23] and clone.tolist() == [0] * 5
    del alias
    assert _native.HostMemory.find(address) is None


@pytest.mark.parametrize("dtype", [torch.half, torch.complex64, torch.float8_e4m3fn])
def test_the_cpu_gets_ordinary_zeros(dtype):
    made = ops.new_unified_tensor(torch.empty(0, dtype=dtype), [2, 3], True)
    assert (made.dtype, made.shape) == (dtype, (2, 3)) and not made.view(torch.uint8).any()
    assert not ops.uvm_storage(made)
    with pytest.raises(RuntimeError, match="uvm_to_cpu: `t` must be in managed or mapped memory"):
        ops.uvm_to_cpu(made)


@pytest.mark.parametrize("sizes", [[3, -1], [2**40, 2**40]])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(RuntimeError, match="new_managed_tensor: `sizes` must"):
        ops.new_managed_tensor(torch.empty(0), sizes)


def test_meta_tensors_get_shapes():
    made = ops.new_host_mapped_tensor(torch.empty(0, dtype=torch.half, device="meta"), [2, 3])
    assert (made.is_meta, made.dtype, made.shape) == (True, torch.half, (2, 3)) and not ops.is_uvm_tensor(made)
    assert ops.create_zch_buffer(5, True, torch.device("meta"))[1].is_meta
