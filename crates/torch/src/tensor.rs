//! torch's tensors.

use crate::shim::{self, fetch, torch};
use fbgemm::{DType, Device, Error, ErrorKind, Result, View};
use fbgemm_core::internal::backend::{Allocation, Allocator, MAX_RANK, Release};
use fbgemm_torch_sys::shim::AtenTensorHandle;
use std::mem::ManuallyDrop;
use std::ops::Range;

/// An owned reference to a tensor.
pub struct TorchTensor(pub AtenTensorHandle);

// SAFETY: torch counts a tensor's references atomically, and lets any thread read its description.
unsafe impl Send for TorchTensor {}
// SAFETY: as for `Send`.
unsafe impl Sync for TorchTensor {}

impl Drop for TorchTensor {
    fn drop(&mut self) {
        // SAFETY: this owns the handle.
        unsafe { torch().shim.aoti_torch_delete_tensor_object(self.0) };
    }
}

impl TorchTensor {
    /// `None` passed for a tensor arrives as an undefined one.
    #[inline]
    pub fn is_defined(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        unsafe { fetch!(aoti_torch_is_defined(self.0)) }
    }

    /// Another reference to the same tensor.
    pub fn try_clone(&self) -> Result<Self> {
        // SAFETY: the handle is live, and the new one is this call's own.
        unsafe { fetch!(aoti_torch_new_tensor_handle(self.0)) }.map(Self)
    }

    #[inline]
    pub fn device(&self, name: &str) -> Result<Device> {
        if !self.is_defined()? {
            return Err(Error::invalid(name, "a tensor", "None"));
        }
        // SAFETY: the handle is live and defined.
        unsafe {
            match fetch!(aoti_torch_get_device_type(self.0))? {
                kind if kind == torch().cpu_type => Ok(shim::cpu()),
                kind => shim::device(name, kind, fetch!(aoti_torch_get_device_index(self.0))?),
            }
        }
    }

    /// # Safety
    /// Nothing may write the elements while the view lives.
    pub unsafe fn view(&self, name: &str) -> Result<View<'_>> {
        let device = self.device(name)?;
        // SAFETY: the handle is live and defined, and its sizes and strides are `rank` numbers that are not negative.
        unsafe {
            let dtype = shim::dtype(name, fetch!(aoti_torch_get_dtype(self.0))?)?;
            let rank = fetch!(aoti_torch_get_dim(self.0))? as usize;
            if fetch!(aoti_torch_get_layout(self.0))? != torch().strided {
                return Err(Error::invalid(name, "a dense tensor", "a sparse one"));
            }
            let list = |numbers: *mut i64| {
                if rank == 0 { &[] } else { std::slice::from_raw_parts(numbers.cast::<usize>(), rank) }
            };
            let shape = list(fetch!(aoti_torch_get_sizes(self.0))?);
            let strides = list(fetch!(aoti_torch_get_strides(self.0))?);
            let data = fetch!(aoti_torch_get_data_ptr(self.0))?.cast();
            let start = fetch!(aoti_torch_get_storage_offset(self.0))? as usize * dtype.size();
            let stored = fetch!(aoti_torch_get_storage_size(self.0))? as usize;

            // A view is large, so it is checked where it will be returned.
            let result = View::from_raw_parts(data, dtype, device, shape, strides);
            let view = result.as_ref().map_err(|error| without_storage(name, error))?;
            // A storage can be shrunk under its tensors, as frameworks do to free it.
            let needed = start + extent(view);
            if !view.is_empty() && needed > stored {
                return Err(too_little_storage(name, needed, stored));
            }
            result
        }
    }

    /// Where the tensor's storage starts, which is the same for all its views. None if it has no elements.
    pub fn storage_address(&self, name: &str) -> Result<Option<usize>> {
        // SAFETY: no element is read, and a tensor that has a view is live, defined and dense.
        unsafe {
            let view = self.view(name)?;
            if view.is_empty() {
                return Ok(None);
            }
            let offset = fetch!(aoti_torch_get_storage_offset(self.0))? as usize;
            Ok(view.as_ptr().addr().checked_sub(offset * view.dtype().size()))
        }
    }

    /// Copies `from` over this tensor, following its strides.
    pub fn assign(&self, name: &str, from: &TorchTensor) -> Result<()> {
        // SAFETY: no element is read.
        let view = unsafe { self.view(name)? };
        if !view.is_empty() && view.shape().iter().zip(view.strides()).any(|(&extent, &step)| extent > 1 && step == 0) {
            let strides = view.strides();
            let sentence = format_args!("`{name}` is written, but its strides {strides:?} repeat elements");
            return Err(Error::bad_argument(name, sentence));
        }
        // SAFETY: both handles are live.
        let failed = unsafe { torch().shim.aoti_torch_copy_(self.0, from.0, 0) } != 0;
        if failed { Err(shim::failure("copy_")) } else { Ok(()) }
    }
}

#[cold]
fn without_storage(name: &str, error: &Error) -> Error {
    Error::invalid(name, "a tensor with storage", format_args!("one whose {error}"))
}

#[cold]
fn too_little_storage(name: &str, needed: usize, stored: usize) -> Error {
    Error::invalid(name, format_args!("backed by {needed} bytes"), format_args!("backed by {stored}"))
}

/// The bytes from a view's first element to the end of its last.
fn extent(view: &View<'_>) -> usize {
    if view.is_empty() {
        return 0;
    }
    (1 + view.shape().iter().zip(view.strides()).map(|(size, stride)| (size - 1) * stride).sum::<usize>())
        * view.dtype().size()
}

/// The addresses from a view's first element to the end of its last.
#[inline]
pub fn byte_range(view: &View<'_>) -> Range<usize> {
    let start = view.as_ptr().addr();
    start..start + extent(view)
}

#[inline]
pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

static OF_TORCH: Release = Release(|handle| drop(TorchTensor(handle.cast())));

impl From<fbgemm::Tensor> for TorchTensor {
    #[inline]
    fn from(tensor: fbgemm::Tensor) -> Self {
        Self(tensor.into_memory().into_handle(&OF_TORCH).expect("this crate's contexts allocate through torch").cast())
    }
}

/// Makes every allocation a tensor of torch's, so that results need no copy and its memory statistics are whole.
pub struct TorchAllocator;

impl TorchAllocator {
    #[cold]
    fn allocate_as_bytes(&self, device: Device, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let code = shim::code(dtype)?;
        let bytes = self.allocate(device, DType::U8, shape)?;
        let data = bytes.data();
        let handle = bytes.into_handle(&OF_TORCH).expect("it was just made here");
        let mut stack = [handle as u64, code as u64];
        // SAFETY: the operator takes a tensor, which it owns from here on, and a type. It returns the same memory.
        unsafe {
            match torch().shim.torch_call_dispatcher(
                c"aten::view".as_ptr(),
                c"dtype".as_ptr(),
                stack.as_mut_ptr(),
                shim::ABI_VERSION,
            ) {
                0 => Ok(Allocation::of_handle(data, stack[0] as _, &OF_TORCH)),
                _ => Err(shim::failure("view")),
            }
        }
    }
}

// SAFETY: the memory is a new tensor of torch's with this device, type and shape, and torch aligns those to 64 bytes.
unsafe impl Allocator for TorchAllocator {
    fn allocate(&self, device: Device, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        // In its deterministic mode torch fills new memory on a GPU, which it cannot do for these types.
        if matches!(dtype, DType::F4E2M1X2 | DType::F8E8M0) {
            return self.allocate_as_bytes(device, dtype, shape);
        }
        let code = shim::code(dtype)?;
        let (kind, index) = match device {
            #[cfg(feature = "emulator")]
            _ if crate::emulation::is_emulated(device) => (torch().cpu_type, -1),
            Device::Cuda(ordinal) | Device::Rocm(ordinal) => (torch().gpu_type, ordinal as i32),
            _ => (torch().cpu_type, -1),
        };
        let mut strides = [1; MAX_RANK];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as i64;
        }
        // SAFETY: the context has checked the rank and that the sizes fit an `i64`. torch aligns storage to 64 bytes,
        // and nothing else has the new tensor.
        unsafe {
            let made = fetch!(aoti_torch_empty_strided(
                shape.len() as i64,
                shape.as_ptr().cast(),
                strides.as_ptr(),
                code,
                kind,
                index
            ));
            let no_room = |_| {
                // Some programs look for torch's own words.
                let words = if kind == torch().gpu_type { "CUDA out of memory. No room" } else { "out of memory" };
                let message = format_args!("{words} on {device} for a tensor of {dtype}{shape:?}");
                Error::new(ErrorKind::OutOfMemory, message)
            };
            let tensor = TorchTensor(made.map_err(no_room)?);
            let data = fetch!(aoti_torch_get_data_ptr(tensor.0))?.cast();
            Ok(Allocation::of_handle(data, ManuallyDrop::new(tensor).0.cast(), &OF_TORCH))
        }
    }
}
