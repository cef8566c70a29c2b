//! The derive macros of `fbgemm-codegen`, which re-exports them. Internal to the fbgemm-rs crates.
#![doc(hidden)]

mod device_type;
mod kernel;

use proc_macro::TokenStream;
use syn::{DeriveInput, parse_macro_input};

/// Shares a type with the kernels, under the same name.
///
/// A `#[repr(C)]` struct is defined in the kernel's source by `STRUCT(Name);`, or by `FIELDS(Name)` inside a struct that
/// adds methods. `#[device(as = "volatile u32*")]` gives a field another C++ type of the same size.
///
/// An enum without fields becomes a namespace of `u32` constants, so kernels too write `Name::Variant`. It can be a
/// variant's constant and, if it is `#[repr(u32)]`, a struct's field.
#[proc_macro_derive(DeviceType, attributes(device))]
pub fn derive_device_type(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    device_type::expand(&input).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Declares and registers a `.cu` file. The struct's fields are the constants that specialise it.
///
/// | Attribute | Meaning |
/// |---|---|
/// | `#[kernel(file = "sort.cu")]` | the source, relative to this Rust file |
/// | `#[kernel(constants(THREADS, STAGES = self.stages()))]` | values that the source sees as `constexpr`s |
/// | `#[kernel(types(Mode))]` | further [`DeviceType`]s, beside those of the parameters and the fields |
/// | `#[kernel(common = function)]` | a `fn() -> Vec<Self>` of the variants that are worth compiling ahead of time |
/// | `#[kernel(hopper_only)]` | only `sm_90a` has its instructions |
/// | `#[entry(sort_pairs(Params), threads = THREADS)]` | a `KERNEL(sort_pairs, ..)`, its parameter and its block size. The struct gets a method of that name |
/// | `#[constant(tested = [..], general = ..)]` | on a field: the values that tests compile, and the one that serves for all others |
///
/// A field `wide_keys` is the macro `WIDE_KEYS` in the source. It is a `bool`, a `u32`, a [`DeviceType`] enum, or an
/// `Option` of one. `None` is `AT_RUN_TIME`, and is an `Option`'s general value. Tests compile every value of a `bool` or
/// an enum unless `tested` says otherwise.
#[proc_macro_derive(Kernel, attributes(kernel, entry, constant))]
pub fn derive_kernel(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    kernel::expand(&input).unwrap_or_else(syn::Error::into_compile_error).into()
}
