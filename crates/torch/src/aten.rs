//! torch's own operations, for operators that make, move, cast or resize tensors. These take any element type.
//!
//! The shim prints the reason of a failure and returns only a flag, so what a user can get wrong is checked first.

use crate::devices::TorchDevice;
use crate::shim::{self, ABI_VERSION, fetch, torch};
use crate::slots::{FromSlot, IntoSlot};
use crate::tensor::TorchTensor;
use fbgemm::{DType, Error, ErrorKind, Result};
use std::ffi::CStr;

fn check(status: i32, function: &str) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(shim::failure(function)) }
}

/// Calls an operator with one result, and returns that result's slot.
///
/// # Safety
/// The slots must follow the operator's schema. It takes over what they own.
unsafe fn dispatch<const N: usize>(operator: &CStr, overload: &CStr, mut stack: [u64; N]) -> Result<u64> {
    // SAFETY: the caller's promise.
    let status = unsafe {
        torch().shim.torch_call_dispatcher(operator.as_ptr(), overload.as_ptr(), stack.as_mut_ptr(), ABI_VERSION)
    };
    check(status, &operator.to_string_lossy()).map(|()| stack[0])
}

/// The type that torch's arithmetic gives to a pair of types.
pub fn promote_types(first: i32, second: i32) -> Result<i32> {
    // SAFETY: the operator takes two types and returns one.
    unsafe { dispatch(c"aten::promote_types", c"", [first as u64, second as u64]) }.map(|slot| slot as i32)
}

pub fn element_size(dtype: i32) -> usize {
    // SAFETY: every type's number here has come from torch.
    unsafe { torch().shim.aoti_torch_dtype_element_size(dtype) }
}

pub fn contiguous_strides(shape: &[i64]) -> Vec<i64> {
    let mut strides = vec![1i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

/// Where a tensor's elements are in its storage, in elements.
pub struct Geometry {
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub offset: i64,
}

impl Geometry {
    pub fn contiguous(shape: &[i64]) -> Self {
        Self { shape: shape.to_vec(), strides: contiguous_strides(shape), offset: 0 }
    }

    /// From the first element to the end of the last.
    pub fn span(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        1 + self.shape.iter().zip(&self.strides).map(|(extent, stride)| (extent - 1) * stride).sum::<i64>() as usize
    }
}

impl TorchTensor {
    /// What Python sees as `None`, where a schema has no optional result.
    pub fn undefined() -> Result<Self> {
        // SAFETY: the call only writes its result.
        unsafe { fetch!(aoti_torch_new_uninitialized_tensor()) }.map(Self)
    }

    /// Its elements are not initialised.
    pub fn empty(device: TorchDevice, dtype: i32, shape: &[i64]) -> Result<Self> {
        let strides = contiguous_strides(shape);
        let rank = shape.len() as i64;
        // SAFETY: both lists have `rank` numbers.
        let made = unsafe {
            fetch!(aoti_torch_empty_strided(rank, shape.as_ptr(), strides.as_ptr(), dtype, device.kind, device.index))
        };
        // Some programs look for torch's own words.
        let words = if device.is_gpu() { "CUDA out of memory. No room" } else { "out of memory" };
        let no_room =
            |_| Error::new(ErrorKind::OutOfMemory, format_args!("{words} on {device} for a tensor of shape {shape:?}"));
        made.map(Self).map_err(no_room)
    }

    pub fn full(device: TorchDevice, dtype: i32, shape: &[i64], value: i32) -> Result<Self> {
        let tensor = Self::empty(device, dtype, shape)?;
        // SAFETY: the handle is live.
        let status = unsafe {
            match value {
                // This one takes more types.
                0 => torch().shim.aoti_torch_zero_(tensor.0),
                _ => torch().aten.aoti_torch_aten_fill__Scalar(tensor.0.cast(), value.into()),
            }
        };
        check(status, "fill_").map(|()| tensor)
    }

    /// A tensor of torch's type `quint4x2` on this one's device, and its bytes, which are not initialised.
    pub fn new_quint4x2(&self, shape: &[i64]) -> Result<(Self, *mut u8)> {
        /// Saved files have this number, so it cannot change. The shim has no name for it.
        const QUINT4X2: i32 = 16;
        type Optional = *const i32;
        type Handle = fbgemm_torch_sys::shim::AtenTensorHandle;
        type NewEmpty = unsafe extern "C" fn(
            Handle,
            *const i64,
            i64,
            Optional,
            Optional,
            Optional,
            i32,
            Optional,
            *mut Handle,
        ) -> i32;
        let none = std::ptr::null();
        let mut handle = std::ptr::null_mut();
        // SAFETY: by its name the function has this type. The handle is live, and the new one is this call's own.
        unsafe {
            let new_empty: NewEmpty = shim::function("aoti_torch_aten_new_empty")?;
            let rank = shape.len() as i64;
            check(new_empty(self.0, shape.as_ptr(), rank, &QUINT4X2, none, none, 0, none, &mut handle), "new_empty")?;
            let tensor = Self(handle);
            let data = fetch!(aoti_torch_get_data_ptr(tensor.0))?;
            Ok((tensor, data.cast()))
        }
    }

    /// torch's number for the element type.
    pub fn dtype_code(&self) -> Result<i32> {
        // SAFETY: the handle is live.
        unsafe { fetch!(aoti_torch_get_dtype(self.0)) }
    }

    /// It fails unless the tensor is dense, and its storage holds all its elements.
    pub fn geometry(&self, name: &str) -> Result<Geometry> {
        self.torch_device(name)?;
        // SAFETY: the handle is live and defined, and a dense tensor has `rank` sizes and strides.
        unsafe {
            if fetch!(aoti_torch_get_layout(self.0))? != torch().strided {
                return Err(Error::invalid(name, "a dense tensor", "a sparse one"));
            }
            let rank = fetch!(aoti_torch_get_dim(self.0))? as usize;
            let list = |numbers: *mut i64| (0..rank).map(|axis| numbers.add(axis).read()).collect();
            let geometry = Geometry {
                shape: list(fetch!(aoti_torch_get_sizes(self.0))?),
                strides: list(fetch!(aoti_torch_get_strides(self.0))?),
                offset: fetch!(aoti_torch_get_storage_offset(self.0))?,
            };
            let needed = (geometry.offset as usize + geometry.span()) * element_size(self.dtype_code()?);
            let stored = fetch!(aoti_torch_get_storage_size(self.0))? as usize;
            if geometry.span() > 0 && needed > stored {
                let sentence = format_args!("`{name}` needs {needed} bytes, but its storage has {stored}");
                return Err(Error::bad_argument(name, sentence));
            }
            Ok(geometry)
        }
    }

    /// Another tensor in the same storage. The offset counts from this one's first element.
    ///
    /// # Safety
    /// The storage must hold the elements.
    pub unsafe fn alias(&self, geometry: &Geometry) -> Result<Self> {
        let Geometry { shape, strides, offset } = geometry;
        assert_eq!(shape.len(), strides.len());
        let rank = shape.len() as i64;
        // SAFETY: the handle is live, and both lists have `rank` numbers.
        unsafe { fetch!(aoti_torch__reinterpret_tensor(self.0, rank, shape.as_ptr(), strides.as_ptr(), *offset)) }
            .map(Self)
    }

    /// The same bytes as elements of another type.
    pub fn view_as(self, dtype: i32) -> Result<Self> {
        // SAFETY: the operator takes a tensor and a type, and returns a tensor.
        unsafe { Self::take(dispatch(c"aten::view", c"dtype", [self.into_slot()?, dtype as u64])?) }
    }

    /// Where the storage starts, even if this tensor has none of its elements. Zero if nothing is stored.
    pub fn storage_start(&self, name: &str) -> Result<usize> {
        let offset = self.geometry(name)?.offset;
        // SAFETY: the handle is live and dense. No element of the alias is read.
        unsafe {
            if fetch!(aoti_torch_get_storage_size(self.0))? == 0 {
                return Ok(0);
            }
            let first = self.alias(&Geometry { offset: -offset, ..Geometry::contiguous(&[1]) })?;
            Ok(fetch!(aoti_torch_get_data_ptr(first.0))?.addr())
        }
    }

    /// A contiguous copy. torch orders one between two GPUs against the streams of both.
    pub fn copy_as(&self, name: &str, device: TorchDevice, dtype: i32) -> Result<Self> {
        let copy = Self::empty(device, dtype, &self.geometry(name)?.shape)?;
        // SAFETY: both handles are live, and both storages hold their elements.
        check(unsafe { torch().shim.aoti_torch_copy_(copy.0, self.0, 0) }, "copy_").map(|()| copy)
    }

    /// As `Tensor.to`: this very tensor, unless the device or the type is another.
    pub fn to(&self, name: &str, device: TorchDevice, dtype: i32) -> Result<Self> {
        if self.torch_device(name)? == device && self.dtype_code()? == dtype {
            return self.try_clone();
        }
        self.copy_as(name, device, dtype)
    }

    /// Returns whether the storage could be made large enough. Otherwise the tensor stays as it is.
    ///
    /// # Safety
    /// No view of the storage may be in use.
    pub unsafe fn resize(&self, shape: &[i64]) -> Result<bool> {
        let resize = |tensor: Self| {
            let arguments = [tensor.into_slot()?, shape.to_vec().into_slot()?, None::<i64>.into_slot()?];
            // SAFETY: the operator takes a tensor, a shape and an optional memory format, and returns a tensor.
            unsafe { Self::take(dispatch(c"aten::resize_", c"", arguments)?) }
        };
        // A `resize_` that fails leaves its tensor reaching beyond the storage, so an alias goes first.
        // SAFETY: the alias has no elements.
        if resize(unsafe { self.alias(&Geometry::contiguous(&[0]))? }).is_err() {
            return Ok(false);
        }
        resize(self.try_clone()?).map(|_| true)
    }
}

/// The tensors in the type that torch's arithmetic would give them. FP8 has no such type, and stays.
pub fn promoted(tensors: &[(&'static str, &TorchTensor)]) -> Result<Vec<TorchTensor>> {
    let mut common = None;
    for (name, tensor) in tensors {
        tensor.torch_device(name)?;
        let code = tensor.dtype_code()?;
        let dtype = shim::dtype(name, code)?;
        if matches!(dtype, DType::F8E4M3 | DType::F8E5M2 | DType::F8E8M0 | DType::F4E2M1X2) {
            return tensors.iter().map(|(_, tensor)| tensor.try_clone()).collect();
        }
        common = Some(match common {
            Some(other) if other != code => promote_types(other, code)?,
            _ => code,
        });
    }
    let Some(common) = common else { return Ok(Vec::new()) };
    tensors.iter().map(|(name, tensor)| tensor.to(name, tensor.torch_device(name)?, common)).collect()
}
