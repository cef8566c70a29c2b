//! Argument checks that all operators share.

use crate::{Context, DType, Device, Error, Result, Tensor, View};

/// The types of tables, outputs and gradients.
pub const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// The types of indices, offsets and lengths.
pub const INDICES: &[DType] = &[DType::I32, DType::I64];

/// Puts a name on any error of a constructor or a module's method. An operator uses [`super::Operator::run`].
#[inline]
pub fn named<T>(name: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    body().map_err(|error| error.during(name))
}

#[inline]
pub fn device(name: &str, view: &View<'_>, context: &Context) -> Result<()> {
    if view.device() == context.device() {
        return Ok(());
    }
    Err(wrong_device(name, context.device(), view.device()))
}

#[cold]
fn wrong_device(name: &str, due: Device, found: Device) -> Error {
    Error::invalid(name, format_args!("on {due}"), format_args!("on {found}"))
}

#[inline]
pub fn dtype(name: &str, view: &View<'_>, allowed: &[DType]) -> Result<()> {
    one_of(name, view.dtype(), allowed)
}

#[inline]
pub fn one_of(name: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&dtype) { Ok(()) } else { Err(wrong_type(name, dtype, allowed)) }
}

#[cold]
fn wrong_type(name: &str, dtype: DType, allowed: &[DType]) -> Error {
    let allowed: Vec<_> = allowed.iter().map(DType::to_string).collect();
    Error::invalid(name, format_args!("of type {}", allowed.join(" or ")), dtype)
}

pub fn len(name: &str, view: &View<'_>, len: usize) -> Result<()> {
    if view.len() == len {
        return Ok(());
    }
    Err(Error::invalid(name, format_args!("{len} elements long"), format_args!("of shape {:?}", view.shape())))
}

pub fn shape(name: &str, view: &View<'_>, shape: &[usize]) -> Result<()> {
    if view.shape() == shape {
        return Ok(());
    }
    Err(Error::invalid(name, format_args!("of shape {shape:?}"), format_args!("of shape {:?}", view.shape())))
}

/// The extents of an input that must have `N` axes.
pub fn axes<const N: usize>(name: &str, view: &View<'_>) -> Result<[usize; N]> {
    let wrong = |_| Error::invalid(name, format_args!("{N}-dimensional"), format_args!("of shape {:?}", view.shape()));
    view.shape().try_into().map_err(wrong)
}

/// A one-dimensional input with any stride.
pub fn vector(name: &str, view: &View<'_>, allowed: &[DType], context: &Context) -> Result<()> {
    device(name, view, context)?;
    dtype(name, view, allowed)?;
    if view.shape().len() == 1 {
        return Ok(());
    }
    Err(Error::invalid(name, "one-dimensional", format_args!("of shape {:?}", view.shape())))
}

/// Storage that is used in place: contiguous, in any shape, with exactly `count` elements.
pub fn storage(name: &str, view: &View<'_>, element: DType, count: usize, context: &Context) -> Result<()> {
    device(name, view, context)?;
    dtype(name, view, &[element])?;
    len(name, view, count)?;
    if view.is_contiguous() {
        return Ok(());
    }
    Err(Error::invalid(name, "contiguous", format_args!("strided by {:?}", view.strides())))
}

/// An input in row-major order without gaps: the caller's own memory if it is that already, else a copy.
pub enum Dense<'a> {
    Borrowed(View<'a>),
    Copied(Tensor),
}

impl<'a> Dense<'a> {
    #[inline]
    pub fn new(context: &Context, view: View<'a>) -> Result<Self> {
        if view.is_contiguous() { Ok(Self::Borrowed(view)) } else { context.copy(view).map(Self::Copied) }
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Copied(tensor) => tensor.view(),
        }
    }
}
