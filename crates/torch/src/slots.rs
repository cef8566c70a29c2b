//! How each type of a schema lies in one of the 64-bit slots of torch's stack.

use crate::schema::Type;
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

/// A value that torch passes.
pub trait FromSlot: Sized + 'static {
    const TYPE: Type;

    /// # Safety
    /// The slot must hold a value of [`Self::TYPE`]. The result takes over whatever the slot owns.
    unsafe fn take(slot: u64) -> Result<Self>;

    /// Whether this is another way to say `None`, where that is allowed.
    fn stands_for_none(&self) -> bool {
        false
    }
}

macro_rules! plain_slots {
    ($($type:ty as $kind:expr, |$slot:ident| $value:expr;)*) => {$(
        impl FromSlot for $type {
            const TYPE: Type = $kind;

            #[inline]
            unsafe fn take($slot: u64) -> Result<Self> {
                Ok($value)
            }
        }
    )*};
}

plain_slots! {
    i64 as Type::Int, |slot| slot as i64;
    bool as Type::Bool, |slot| slot as u8 != 0;
    f64 as Type::Float, |slot| f64::from_bits(slot);
    ScalarType as Type::Named("ScalarType"), |slot| ScalarType(slot as i32);
}

impl FromSlot for TorchTensor {
    const TYPE: Type = Type::Tensor;

    #[inline]
    unsafe fn take(slot: u64) -> Result<Self> {
        Ok(Self(slot as _))
    }

    /// A tensor that torch cannot describe is not `None`. It fails when it is borrowed.
    #[inline]
    fn stands_for_none(&self) -> bool {
        matches!(self.is_defined(), Ok(false))
    }
}

impl FromSlot for String {
    const TYPE: Type = Type::Str;

    unsafe fn take(slot: u64) -> Result<Self> {
        // SAFETY: the slot owns a string, which is deleted after its bytes are copied.
        unsafe {
            let copy = || {
                let data = fetch!(torch_string_c_str(slot as _))?;
                let len = fetch!(torch_string_length(slot as _))?;
                let bytes = std::slice::from_raw_parts(data.cast(), len);
                // A plan has kilobytes, and the strict check is ten times faster than the lossy one.
                Ok(str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes).into_owned(), str::to_owned))
            };
            let text = copy();
            torch().shim.torch_delete_string(slot as _);
            text
        }
    }
}

impl<T: FromSlot> FromSlot for Vec<T> {
    const TYPE: Type = Type::List(&T::TYPE);

    unsafe fn take(slot: u64) -> Result<Self> {
        // SAFETY: the slot owns a list of `T`, which does not own its items.
        unsafe {
            let take_items = || {
                let len = fetch!(torch_list_size(slot as _))?;
                let mut items = Vec::with_capacity(len);
                for index in 0..len {
                    items.push(T::take(fetch!(torch_list_get_item(slot as _, index))?)?);
                }
                Ok(items)
            };
            let items = take_items();
            torch().shim.torch_delete_list(slot as _);
            items
        }
    }
}

impl<T: FromSlot> FromSlot for Option<T> {
    const TYPE: Type = Type::Optional(&T::TYPE);

    #[inline]
    unsafe fn take(slot: u64) -> Result<Self> {
        if slot == 0 {
            return Ok(None);
        }
        // SAFETY: the slot owns one more slot, which C++'s `new` made, and which holds a `T`.
        unsafe {
            let inner = (slot as *const u64).read();
            (torch().delete)(slot as *mut c_void);
            T::take(inner).map(Some)
        }
    }
}

/// A value that torch can be given.
pub trait IntoSlot {
    const TYPE: Type;

    /// The slot takes over whatever this owns.
    fn into_slot(self) -> Result<u64>;
}

impl IntoSlot for i64 {
    const TYPE: Type = Type::Int;

    fn into_slot(self) -> Result<u64> {
        Ok(self as u64)
    }
}

impl IntoSlot for f64 {
    const TYPE: Type = Type::Float;

    fn into_slot(self) -> Result<u64> {
        Ok(self.to_bits())
    }
}

impl IntoSlot for bool {
    const TYPE: Type = Type::Bool;

    fn into_slot(self) -> Result<u64> {
        Ok(self.into())
    }
}

impl IntoSlot for TorchTensor {
    const TYPE: Type = Type::Tensor;

    #[inline]
    fn into_slot(self) -> Result<u64> {
        Ok(std::mem::ManuallyDrop::new(self).0 as u64)
    }
}

impl IntoSlot for fbgemm::Tensor {
    const TYPE: Type = Type::Tensor;

    #[inline]
    fn into_slot(self) -> Result<u64> {
        TorchTensor::from(self).into_slot()
    }
}

impl<T: IntoSlot> IntoSlot for Option<T> {
    const TYPE: Type = Type::Optional(&T::TYPE);

    fn into_slot(self) -> Result<u64> {
        let Some(value) = self else { return Ok(0) };
        let value = value.into_slot()?;
        // SAFETY: torch frees the extra slot with the `delete` that matches this `new`.
        unsafe {
            let inner = (torch().new)(size_of::<u64>()).cast::<u64>();
            inner.write(value);
            Ok(inner as u64)
        }
    }
}

impl<T: IntoSlot> IntoSlot for Vec<T> {
    const TYPE: Type = Type::List(&T::TYPE);

    fn into_slot(self) -> Result<u64> {
        // SAFETY: the list is new, and takes over the items. It is deleted only if nobody gets it.
        unsafe {
            let list = fetch!(torch_new_list_reserve_size(self.len()))?;
            let push = |item: T| match torch().shim.torch_list_push_back(list, item.into_slot()?) {
                0 => Ok(()),
                _ => Err(shim::failure("torch_list_push_back")),
            };
            if let Err(error) = self.into_iter().try_for_each(push) {
                torch().shim.torch_delete_list(list);
                return Err(error);
            }
            Ok(list as u64)
        }
    }
}

/// What an operator returns: a `Result` of nothing, of one [`IntoSlot`], or of a tuple of them.
pub trait Results {
    const TYPES: &'static [Type];

    /// # Safety
    /// The stack must have a slot for each of [`Self::TYPES`].
    unsafe fn store(self, stack: *mut u64) -> Result<()>;
}

impl Results for Result<()> {
    const TYPES: &'static [Type] = &[];

    unsafe fn store(self, _: *mut u64) -> Result<()> {
        self
    }
}

impl<T: IntoSlot> Results for Result<T> {
    const TYPES: &'static [Type] = &[T::TYPE];

    unsafe fn store(self, stack: *mut u64) -> Result<()> {
        let slot = self?.into_slot()?;
        // SAFETY: the caller's promise.
        unsafe { stack.write(slot) };
        Ok(())
    }
}

macro_rules! tuples {
    ($(($($item:ident)*))*) => {$(
        #[allow(non_snake_case)]
        impl<$($item: IntoSlot),*> Results for Result<($($item,)*)> {
            const TYPES: &'static [Type] = &[$($item::TYPE),*];

            unsafe fn store(self, stack: *mut u64) -> Result<()> {
                let ($($item,)*) = self?;
                let slots = [$($item.into_slot()?),*];
                // SAFETY: the caller's promise.
                unsafe { stack.copy_from_nonoverlapping(slots.as_ptr(), slots.len()) };
                Ok(())
            }
        }
    )*};
}

tuples! { (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) }
