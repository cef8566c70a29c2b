//! How each type of a schema lies in one of the 64-bit slots of torch's stack.

use crate::shim::{self, fetch, torch};
use crate::tensor::TorchTensor;
use fbgemm::{DType, Result};
use std::ffi::c_void;

/// A schema's `ScalarType`.
pub struct ScalarType(i32);

impl ScalarType {
    pub fn dtype(&self, name: &str) -> Result<DType> {
        shim::dtype(name, self.0)
    }
}

/// A type of a schema's argument.
pub trait Argument {
    /// # Safety
    /// The slot must hold this type. The result takes over whatever the slot owns.
    unsafe fn take(slot: u64) -> Self;
}

macro_rules! arguments {
    ($($type:ty: |$slot:ident| $value:expr;)*) => {$(
        impl Argument for $type {
            unsafe fn take($slot: u64) -> Self {
                $value
            }
        }
    )*};
}

arguments! {
    i64: |slot| slot as i64;
    bool: |slot| slot as u8 != 0;
    f64: |slot| f64::from_bits(slot);
    ScalarType: |slot| ScalarType(slot as i32);
    TorchTensor: |slot| TorchTensor(slot as _);
}

impl Argument for String {
    unsafe fn take(slot: u64) -> Self {
        // SAFETY: the slot owns a string, which is deleted after its bytes are copied.
        unsafe {
            let parts = fetch!(torch_string_c_str(slot as _))
                .and_then(|data| Ok((data, fetch!(torch_string_length(slot as _))?)));
            let text = parts
                .map(|(data, len)| String::from_utf8_lossy(std::slice::from_raw_parts(data.cast(), len)).into_owned());
            torch().shim.torch_delete_string(slot as _);
            text.unwrap_or_default()
        }
    }
}

impl<T: Argument> Argument for Vec<T> {
    unsafe fn take(slot: u64) -> Self {
        // SAFETY: the slot owns a list, which does not own its items.
        unsafe {
            let len = fetch!(torch_list_size(slot as _)).unwrap_or(0);
            let items = (0..len)
                .filter_map(|i| fetch!(torch_list_get_item(slot as _, i)).ok())
                .map(|item| T::take(item))
                .collect();
            torch().shim.torch_delete_list(slot as _);
            items
        }
    }
}

impl<T: Argument> Argument for Option<T> {
    unsafe fn take(slot: u64) -> Self {
        // SAFETY: the slot is zero, or owns one more slot that C++'s `new` made.
        (slot != 0).then(|| unsafe {
            let inner = (slot as *const u64).read();
            (torch().delete)(slot as *mut c_void);
            T::take(inner)
        })
    }
}

/// A type of one of a schema's results.
pub trait Output {
    /// The slot takes over whatever this owns.
    fn into_slot(self) -> u64;
}

impl Output for i64 {
    fn into_slot(self) -> u64 {
        self as u64
    }
}

impl Output for f64 {
    fn into_slot(self) -> u64 {
        self.to_bits()
    }
}

impl Output for bool {
    fn into_slot(self) -> u64 {
        self.into()
    }
}

impl Output for TorchTensor {
    fn into_slot(self) -> u64 {
        std::mem::ManuallyDrop::new(self).0 as u64
    }
}

impl Output for fbgemm::Tensor {
    fn into_slot(self) -> u64 {
        TorchTensor::from(self).into_slot()
    }
}

impl<T: Output> Output for Option<T> {
    fn into_slot(self) -> u64 {
        // SAFETY: torch frees the extra slot with the `delete` that matches this `new`.
        self.map_or(0, |value| unsafe {
            let inner = (torch().new)(size_of::<u64>()).cast::<u64>();
            inner.write(value.into_slot());
            inner as u64
        })
    }
}

impl<T: Output> Output for Vec<T> {
    fn into_slot(self) -> u64 {
        // SAFETY: the list is new, and has room for the items, which it takes over.
        unsafe {
            let list = fetch!(torch_new_list_reserve_size(self.len())).expect("a short list can be allocated");
            self.into_iter().for_each(|item| _ = torch().shim.torch_list_push_back(list, item.into_slot()));
            list as u64
        }
    }
}

/// What an operator returns: nothing, one [`Output`], or a tuple of them.
pub trait Results {
    fn into_slots(self, put: &mut dyn FnMut(u64));
}

impl<T: Output> Results for T {
    fn into_slots(self, put: &mut dyn FnMut(u64)) {
        put(self.into_slot());
    }
}

macro_rules! tuples {
    ($(($($item:ident)*))*) => {$(
        #[allow(non_snake_case, unused_variables)]
        impl<$($item: Output),*> Results for ($($item,)*) {
            fn into_slots(self, put: &mut dyn FnMut(u64)) {
                let ($($item,)*) = self;
                $(put($item.into_slot());)*
            }
        }
    )*};
}

tuples! { () (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) }
