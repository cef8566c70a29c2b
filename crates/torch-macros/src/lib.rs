//! The attribute [`macro@operator`], for the crate fbgemm-torch alone.

#![doc(hidden)]

mod expand;
mod fake;
mod options;
mod parameter;

use proc_macro::TokenStream;

/// Makes a function a torch operator, and registers it.
///
/// ```ignore
/// #[operator(fbgemm, fake = empty(values, [offsets.shape[0] - 1, max_length, *values.shape[1..]]))]
/// fn pad(
///     context: &Context,
///     values: View,
///     offsets: View,
///     #[symbolic] max_length: usize,
///     #[default(0.)] padding: f64,
/// ) -> Result<Tensor> {
///     jagged::to_padded(context, values, &[offsets], &[max_length], padding.into())
/// }
/// ```
///
/// That defines `fbgemm::pad(Tensor values, Tensor offsets, SymInt max_length, float padding=0.) -> Tensor`. Before the
/// function runs, its arguments are checked against their types, and a tensor that it writes against all the others for
/// overlap. Errors name the operator and the parameter.
///
/// # Parameters
///
/// | Rust | Schema | |
/// |---|---|---|
/// | `View` | `Tensor` | any strides |
/// | `ViewMut` | `Tensor(a!)` | must be contiguous |
/// | `TensorArg` | `Tensor` | unchecked until the function calls `view` |
/// | `TensorArgMut` | `Tensor(a!)` | likewise; its `change` takes any strides |
/// | `&TorchTensor`, `&[TorchTensor]` | `Tensor`, `Tensor[]` | torch's handles, to hand on or to borrow later |
/// | `i64`, `usize`, `u32`, `i32` | `int` | a value out of range is an error |
/// | `f64`, `bool`, `&str`, `DType` | `float`, `bool`, `str`, `ScalarType` | |
/// | `Option<T>`, `Vec<T>` | `T?`, `T[]` | |
///
/// Three types are no part of the schema:
/// - `&Context` is the device and current stream of the first tensor argument, or of the one that `device` names.
/// - `OperatorName` is the name that the operator was called by.
/// - `&Borrows` borrows further tensors, under the same check for overlap.
///
/// The schema drops a parameter's leading underscore. A parameter may have these attributes:
/// - `#[default(value)]`: `None`, a number, `true`, `false`, a string or `[]`.
/// - `#[symbolic]`: its integers are `SymInt`.
/// - `#[keyword_only]`: this one and those after it.
/// - `#[name("other")]`: its name in the schema. Errors keep the name in Rust.
/// - `#[written]`: the schema marks it as written although its type cannot say so, as for a `&[TorchTensor]`.
/// - `#[alias(f)]`: the letter in `Tensor(f!)`. Without it, written tensors take the free letters in order.
/// - `#[unmarked]`: it is written, but FBGEMM's schema does not say so.
///
/// # Results
///
/// The function returns a `Result` of `()`, of one value or of a tuple. A value is a `Tensor`, `TorchTensor`, `i64`,
/// `f64` or `bool`, or an `Option` or `Vec` of one.
///
/// # Options
///
/// The namespace comes first: `fbgemm`, or `fbgemm_rs` for a private operator. Then, in any order:
/// - `device = parameter`: the tensor, or list of them, that gives the `&Context`.
/// - `also = [name, ..]`: further operators with the same signature and body.
/// - `results = (name, ..)`: the results' names in the schema.
/// - `returns = parameter`: the one result is this written argument, as in `-> Tensor(a!)`.
/// - `composite`: it runs under tracing too, so it may read no tensor (`CompositeImplicitAutograd`).
/// - `explicit`: one kernel serves every device, and calls without a tensor (`CompositeExplicitAutograd`).
/// - `untraceable`: it lacks the tag `pt2_compliant_tag`.
/// - `fake = rule`: its results on fake and meta tensors, for `torch.compile` and export.
///
/// # Fake rules
///
/// | Rule | Result |
/// |---|---|
/// | `()` | none: the operator only mutates |
/// | `like(x)` | a tensor with the shape, type and device of `x` |
/// | `empty(x, [extent, ..])` | one with this shape, and the type and device of `x` |
/// | `like(x, int64)`, `empty(x, [..], dtype)` | those with another type: torch's name, or a `DType` parameter |
/// | `(rule, ..)`, `[rule, ..]` | several results, a list |
/// | `if flag { rule }` | an optional result |
///
/// A tensor is a parameter, or an item such as `offsets[0]`. An extent is made of numbers, integer parameters,
/// `x.shape[-1]`, `x.numel()`, `+`, `-`, `*`, `/` and `max(a, b)`. `dynamic()` is one that depends on the data, and
/// `dynamic_unless(hint)` is too if the optional `hint` is `None`. `*x.shape[1..]` and `*list` stand for several.
///
/// An operator that needs more gets a function under `@register_fake` in `python/fbgemm_gpu/_ops`, and one that
/// returns an argument gets one under `@register_decomposition`.
#[proc_macro_attribute]
pub fn operator(options: TokenStream, function: TokenStream) -> TokenStream {
    let options = syn::parse_macro_input!(options as options::Options);
    let function = syn::parse_macro_input!(function as syn::ItemFn);
    expand::operator(&options, function).unwrap_or_else(syn::Error::into_compile_error).into()
}
