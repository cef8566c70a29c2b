//! Indices, offsets or lengths on the CPU, which come as `i32` or as `i64`.

use super::lists;
use crate::{DType, Element, Result, View};
use std::ops::Range;

/// A slice of either index type. [`HostInts::get`] costs a predictable branch, and `each_int!` avoids that.
#[derive(Clone, Copy, Debug)]
pub enum HostInts<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

/// Evaluates `$body` with `$slice` bound to the typed slice of a `HostInts`.
#[doc(hidden)]
#[macro_export]
macro_rules! __each_int {
    ($ints:expr, |$slice:ident| $body:expr) => {
        match $ints {
            $crate::internal::HostInts::I32($slice) => $body,
            $crate::internal::HostInts::I64($slice) => $body,
        }
    };
}

impl<'a> HostInts<'a> {
    /// The elements of a contiguous view on the CPU.
    #[inline]
    pub fn new(view: View<'a>) -> Result<Self> {
        if view.dtype() == DType::I32 { view.as_slice().map(Self::I32) } else { view.as_slice().map(Self::I64) }
    }

    #[inline(always)]
    pub fn get(self, at: usize) -> i64 {
        __each_int!(self, |slice| slice[at].to_i64())
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        __each_int!(self, |slice| slice.len())
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Calls `visit` with each position of the range and its value.
    #[inline(always)]
    pub fn for_each(self, range: Range<usize>, mut visit: impl FnMut(usize, i64)) {
        __each_int!(self, |slice| {
            slice[range.clone()].iter().zip(range).for_each(|(value, at)| visit(at, value.to_i64()))
        })
    }

    /// What `make` gives for each value of the range.
    #[inline(always)]
    pub fn collect<T>(self, range: Range<usize>, mut make: impl FnMut(i64) -> T) -> Result<Vec<T>> {
        __each_int!(self, |slice| lists::collect(slice[range].iter().map(|value| make(value.to_i64()))))
    }
}

/// `i32` or `i64`.
pub trait Int: Element + Ord {
    fn to_i64(self) -> i64;
    /// The low bits of `value`.
    fn wrapped(value: i64) -> Self;
}

impl Int for i32 {
    #[inline(always)]
    fn to_i64(self) -> i64 {
        self.into()
    }

    #[inline(always)]
    fn wrapped(value: i64) -> Self {
        value as Self
    }
}

impl Int for i64 {
    #[inline(always)]
    fn to_i64(self) -> i64 {
        self
    }

    #[inline(always)]
    fn wrapped(value: i64) -> Self {
        value
    }
}
