//! The Rust types that kernels can take as fields, constants and literals.

use crate::Declarations;
use fbgemm_core::DType;
use fbgemm_core::internal::backend::Shared;
use std::ffi::c_void;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

/// The value of a constant that tells a kernel to read the choice from its parameters instead.
pub const AT_RUN_TIME: u32 = 255;

/// The types that kernels compute on, for a constant's `tested`.
pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// A type whose definition a kernel's source can ask for.
pub trait Declared {
    fn add_to(declarations: &mut Declarations);
}

/// A type that can be a field of a kernel's parameter.
///
/// # Safety
/// The C++ type that the methods name must have this type's layout.
pub unsafe trait DeviceType {
    /// Declares the type, and those that it holds or points to. Returns its C++ name, or that of an array's elements.
    fn declare(declarations: &mut Declarations) -> String;

    /// What follows the name of a field of this type, such as `[4]`.
    fn extents() -> String {
        String::new()
    }
}

macro_rules! scalars {
    ($($type:ty => $name:literal),*) => {$(
        // SAFETY: GPUs are used from 64-bit hosts only, where the two types are the same.
        unsafe impl DeviceType for $type {
            fn declare(_: &mut Declarations) -> String {
                $name.to_owned()
            }
        }
    )*};
}

scalars!(u8 => "u8", u16 => "u16", u32 => "u32", u64 => "u64", usize => "u64", bool => "bool", c_void => "void");
scalars!(i8 => "signed char", i16 => "short", i32 => "i32", i64 => "i64", f32 => "float", f64 => "double");
scalars!(AtomicU32 => "u32", AtomicU64 => "u64", AtomicI64 => "i64");

macro_rules! pointers {
    ($($type:ty => $suffix:literal),*) => {$(
        // SAFETY: as for the scalars. A pointer to an array points to its first element.
        unsafe impl<T: DeviceType> DeviceType for $type {
            fn declare(declarations: &mut Declarations) -> String {
                T::declare(declarations) + $suffix
            }
        }
    )*};
}

pointers!(*const T => " const*", *mut T => "*", Shared<T> => "*");

// SAFETY: both languages lay an array's elements end to end.
unsafe impl<T: DeviceType, const COUNT: usize> DeviceType for [T; COUNT] {
    fn declare(declarations: &mut Declarations) -> String {
        T::declare(declarations)
    }

    fn extents() -> String {
        format!("[{COUNT}]{}", T::extents())
    }
}

/// The type of a constant that specialises a kernel.
pub trait ConstantType: Declared + Copy {
    /// The type without its `Option`.
    type Fixed: Copy + Into<Self>;

    fn all_of(values: &[Self::Fixed]) -> Vec<Self> {
        values.iter().map(|&value| value.into()).collect()
    }

    /// Every value, if there are few.
    fn all() -> Vec<Self>;
    fn number(self) -> u32;

    /// The inverse of `number`.
    fn from_number(number: u32) -> Self {
        Self::all().into_iter().find(|value| value.number() == number).expect("variants hold numbers of values")
    }
}

/// A constant's type that needs no `general = ..`.
#[diagnostic::on_unimplemented(
    message = "a constant of type `{Self}` needs `#[constant(general = ..)]`, or an `Option`"
)]
pub trait HasGeneralValue {
    const GENERAL: Self;
}

impl Declared for bool {
    fn add_to(_: &mut Declarations) {}
}

impl ConstantType for bool {
    type Fixed = Self;

    fn all() -> Vec<Self> {
        vec![false, true]
    }

    fn number(self) -> u32 {
        self.into()
    }
}

impl Declared for u32 {
    fn add_to(_: &mut Declarations) {}
}

impl ConstantType for u32 {
    type Fixed = Self;

    fn all() -> Vec<Self> {
        Vec::new()
    }

    fn number(self) -> u32 {
        self
    }

    fn from_number(number: u32) -> Self {
        number
    }
}

impl<T: Declared> Declared for Option<T> {
    fn add_to(declarations: &mut Declarations) {
        T::add_to(declarations);
    }
}

impl<T: ConstantType> ConstantType for Option<T> {
    type Fixed = T;

    fn all() -> Vec<Self> {
        T::all().into_iter().map(Some).collect()
    }

    fn number(self) -> u32 {
        self.map_or(AT_RUN_TIME, T::number)
    }

    fn from_number(number: u32) -> Self {
        (number != AT_RUN_TIME).then(|| T::from_number(number))
    }
}

impl<T> HasGeneralValue for Option<T> {
    const GENERAL: Self = None;
}

/// What `derive(DeviceType)` makes of an enum.
#[macro_export]
macro_rules! device_enum {
    (field $name:ident) => {
        const _: () = assert!(size_of::<$name>() == size_of::<u32>());

        // SAFETY: the enum is `repr(u32)`.
        #[doc(hidden)]
        unsafe impl $crate::DeviceType for $name {
            fn declare(declarations: &mut $crate::Declarations) -> String {
                declarations.add::<Self>();
                "u32".to_owned()
            }
        }
    };
    ($name:ident: $($variant:ident),*) => {
        #[doc(hidden)]
        impl $crate::Declared for $name {
            fn add_to(declarations: &mut $crate::Declarations) {
                declarations.add_enum::<Self>(stringify!($name), &[$((stringify!($variant), Self::$variant as u32)),*]);
            }
        }

        #[doc(hidden)]
        impl $crate::ConstantType for $name {
            type Fixed = Self;

            fn all() -> Vec<Self> {
                vec![$(Self::$variant),*]
            }

            fn number(self) -> u32 {
                self as u32
            }
        }
    };
}

device_enum!(DType: F32, F16, BF16, F64, I32, I64, U8, I8, I16, Bool, F8E4M3, F8E5M2, F8E8M0, F4E2M1X2);
device_enum!(field DType);

/// A value that can be exported as a `constexpr`.
pub trait Literal {
    fn literal(self) -> String;
}

macro_rules! literals {
    ($($type:ty => $format:literal),*) => {$(
        impl Literal for $type {
            fn literal(self) -> String {
                format!($format, self)
            }
        }
    )*};
}

literals!(bool => "{}", u8 => "{}u", u16 => "{}u", u32 => "{}u", u64 => "{}ull", i32 => "{}", i64 => "{}ll");
literals!(f32 => "{:e}f", f64 => "{:e}");

/// Sizes are `u32` where they fit, since 64-bit arithmetic is slow on GPUs.
impl Literal for usize {
    fn literal(self) -> String {
        u32::try_from(self).map_or_else(|_| (self as u64).literal(), u32::literal)
    }
}
