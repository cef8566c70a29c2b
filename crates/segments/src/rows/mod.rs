//! Gathering rows by index, and the scatter-add that is its gradient.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::{Ints, Operator, rows_of, with_rows};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{DType, Error, Result, Tensor, View};

/// The types that [`scatter_add`] takes. Sums are kept in `f32`, or in `f64` for that type.
pub const SUMMABLE: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64];

/// One table of a batch, and the rows that some indices gather from it.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    /// The `count` indices from `first` on are this table's.
    pub indices: &'a Ints<'a>,
    pub first: usize,
    pub count: usize,
    pub dtype: DType,
    /// `rows` contiguous rows of `width` elements.
    pub table: *mut u8,
    pub rows: usize,
    pub width: usize,
    /// `count` rows of `width` elements, which start `stride` elements apart.
    pub gathered: *mut u8,
    pub stride: usize,
}

// SAFETY: the pointers are only used under the promises of `gather_all` and `scatter_add_all`.
unsafe impl Sync for Lookup<'_> {}

impl<'a> Lookup<'a> {
    /// All of `indices`, between two contiguous tensors whose rows lie along the first axis.
    pub fn whole(indices: &'a Ints<'a>, table: View<'_>, gathered: View<'_>) -> Self {
        let rows = table.shape().first().copied().unwrap_or(1);
        let width = table.shape().iter().skip(1).product();
        let dtype = table.dtype();
        let table = table.as_ptr().cast_mut();
        let gathered = gathered.as_ptr().cast_mut();
        Self { indices, first: 0, count: indices.len(), dtype, table, rows, width, gathered, stride: width }
    }
}

/// `values[indices]`, for any type. The rows of `values`, which is the argument `name`, lie along its first axis.
pub fn gather(op: &Operator<'_>, name: &str, values: View<'_>, indices: &Ints<'_>) -> Result<Tensor> {
    rows_of(op, name, &values)?;
    let dense = Dense::new(op, values)?;
    // SAFETY: the result has a row for each index, and `gather_all` writes them all or fails.
    unsafe {
        let result = op.uninit(values.dtype(), &with_rows(values.shape(), indices.len()))?;
        gather_all(op, &[Lookup::whole(indices, dense.view(), result.view())])?;
        Ok(result)
    }
}

/// The gradient of [`gather`]: `rows` rows, each the sum of the rows of `values` whose index names it.
///
/// A device adds in the same order on every run. On a GPU there can be at most 2^31 - 2^13 indices.
pub fn scatter_add(op: &Operator<'_>, name: &str, values: View<'_>, indices: &Ints<'_>, rows: usize) -> Result<Tensor> {
    validate::dtype(name, &values, SUMMABLE)?;
    if rows_of(op, name, &values)?.0 != indices.len() {
        let found = format_args!("of shape {:?}", values.shape());
        return Err(Error::invalid(name, format_args!("{} rows long", indices.len()), found));
    }
    let dense = Dense::new(op, values)?;
    // SAFETY: `values` has a row for each index, and `scatter_add_all` writes every row of the result or fails.
    unsafe {
        let result = op.uninit(values.dtype(), &with_rows(values.shape(), rows))?;
        scatter_add_all(op, &[Lookup::whole(indices, result.view(), dense.view())])?;
        Ok(result)
    }
}

/// Writes the gathered rows of each table. A GPU takes one launch for 32 tables, and writes zeros for a bad index.
///
/// # Safety
/// Each lookup must describe memory on the operator's device, aligned for its type, and indices that its list has. The
/// gathered rows must be writable, and overlap nothing else.
pub unsafe fn gather_all(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { on_device!(gather(op, lookups)) }
}

/// Overwrites every row of each table with the sum of the gathered rows whose index names it.
///
/// # Safety
/// As for [`gather_all`], but it is the tables that are written.
pub unsafe fn scatter_add_all(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    lookups.iter().try_for_each(|lookup| validate::one_of("gradient", lookup.dtype, SUMMABLE))?;
    // SAFETY: the caller's promise.
    unsafe { on_device!(scatter_add(op, lookups)) }
}
