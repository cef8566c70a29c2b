//! Tensors on memory that torch has not allocated.

use crate::aten::element_size;
use crate::devices::TorchDevice;
use crate::shim::{self, torch};
use crate::tensor::TorchTensor;
use fbgemm::{DType, Device, Result};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

/// A range of memory, with what keeps it allocated.
pub struct Blob {
    pub data: *mut u8,
    pub bytes: usize,
    pub owner: Box<dyn Send>,
}

impl Blob {
    /// A vector of all the elements that fit. Its storage takes over the blob.
    ///
    /// # Safety
    /// The device must reach the memory while the owner lives. A GPU must be the one that the memory was made for.
    pub unsafe fn into_tensor(self, device: TorchDevice, dtype: i32) -> Result<TorchTensor> {
        unsafe extern "C" fn release(_data: *mut c_void, blob: *mut c_void) {
            // SAFETY: torch calls this once, with the box that it was given.
            drop(unsafe { Box::from_raw(blob.cast::<Blob>()) });
        }
        let data = self.data.cast();
        let len = (self.bytes / element_size(dtype)) as i64;
        // If torch fails, it may or may not have released the blob, which is therefore left alone.
        let blob = Box::into_raw(Box::new(self)).cast();
        let TorchDevice { kind, index } = device;
        let mut tensor = null_mut();
        // SAFETY: the caller's promise. The shape and the strides are one number each.
        let status = unsafe {
            let (shim, layout) = (&torch().shim, torch().strided);
            shim.torch_from_blob(
                data,
                1,
                &len,
                &1,
                0,
                dtype,
                kind,
                index,
                &mut tensor,
                layout,
                null(),
                0,
                Some(release),
                blob,
            )
        };
        if status == 0 { Ok(TorchTensor(tensor)) } else { Err(shim::failure("torch_from_blob")) }
    }

    /// As [`Self::into_tensor`], for any GPU. The shim refuses all but the one that the driver names as the memory's,
    /// so this goes through DLPack.
    ///
    /// # Safety
    /// The GPU must exist, and reach the memory while the owner lives.
    pub unsafe fn into_tensor_on_any_gpu(self, ordinal: u32, dtype: i32) -> Result<TorchTensor> {
        unsafe extern "C" fn release(managed: *mut DlManagedTensor) {
            // SAFETY: torch calls this once, with the box that it was given.
            drop(unsafe { Box::from_raw(managed) });
        }
        // SAFETY: by its name, the function has this type. The second argument is a `std::function`.
        let from_dlpack: unsafe extern "C" fn(*mut DlManagedTensor, *mut [usize; 4]) -> ReturnedTensor =
            unsafe { shim::function("_ZN2at10fromDLPackEP15DLManagedTensorSt8functionIFvPvEE")? };
        let managed = Box::into_raw(Box::new(DlManagedTensor {
            data: self.data,
            device_type: if matches!(shim::gpu(ordinal), Device::Rocm(_)) { DL_ROCM } else { DL_CUDA },
            device_id: ordinal as i32,
            rank: 1,
            type_code: DL_UNSIGNED,
            bits: 8,
            lanes: 1,
            shape: null(),
            strides: null(),
            byte_offset: 0,
            context: null_mut(),
            deleter: release,
            len: (self.bytes - self.bytes % element_size(dtype)) as i64,
            _owner: self.owner,
        }));
        // SAFETY: the description is valid and stays in its box, so torch throws nothing. An empty `std::function` is
        // all zeros. A handle of the shim is an `at::Tensor` from `new`.
        let bytes = unsafe {
            (*managed).shape = &raw const (*managed).len;
            let tensor = from_dlpack(managed, &mut [0; 4]);
            let handle = (torch().new)(size_of::<usize>());
            handle.cast::<*mut c_void>().write(tensor.pointer);
            TorchTensor(handle.cast())
        };
        if dtype == shim::code(DType::U8)? { Ok(bytes) } else { bytes.view_as(dtype) }
    }
}

const DL_CUDA: i32 = 2;
const DL_ROCM: i32 = 10;
const DL_UNSIGNED: u8 = 1;

/// DLPack's `DLManagedTensor`, and then what it refers to.
#[repr(C)]
struct DlManagedTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    len: i64,
    _owner: Box<dyn Send>,
}

/// `at::Tensor`. C++ returns it through memory, as C does only with a struct of more than two words.
#[repr(C)]
struct ReturnedTensor {
    pointer: *mut c_void,
    rest: MaybeUninit<[usize; 2]>,
}
