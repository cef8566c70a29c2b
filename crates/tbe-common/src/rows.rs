//! How kernels reach a table's rows. `rows.cuh` is the GPU's side.

use crate::Plan;
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Result, View, ViewMut};

/// The rows that a lookup reads: the buffer of all tables, which converts into this.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    view: View<'a>,
    addressed: bool,
    aligned: bool,
}

/// The rows that an update writes: the buffer of all tables, which converts into this.
#[derive(Debug)]
pub struct RowsMut<'a>(Rows<'a>);

impl<'a, T: Into<View<'a>>> From<T> for Rows<'a> {
    fn from(tables: T) -> Self {
        Self { view: tables.into(), addressed: false, aligned: false }
    }
}

impl<'a, T: Into<ViewMut<'a>>> From<T> for RowsMut<'a> {
    fn from(tables: T) -> Self {
        Self(Rows { view: tables.into().into_view(), addressed: false, aligned: false })
    }
}

#[doc(hidden)]
impl<'a> Rows<'a> {
    /// Rows that live elsewhere, such as in a cache: one `i64` address for each index of the batch.
    ///
    /// # Safety
    /// Each address must be that of the row which its index means after the bounds rules, readable during `'a` by
    /// the context's device, with any padding that the row has. Those of skipped lookups are not used. If `aligned`,
    /// each must be a multiple of the largest power of two up to 16 that divides the bytes of its row.
    pub unsafe fn addressed(addresses: View<'a>, aligned: bool) -> Self {
        Self { view: addresses, addressed: true, aligned }
    }

    pub fn resolver(&self, context: &Context, plan: &Plan, lookups: usize) -> Result<Resolver> {
        self.resolver_of(context, plan.table_dtype(), plan.elements(), lookups)
    }

    /// For a buffer of all tables with this type and length.
    pub fn resolver_of(&self, context: &Context, dtype: DType, elements: usize, lookups: usize) -> Result<Resolver> {
        let data = self.view.as_ptr().cast_mut();
        if self.addressed {
            validate::storage("addresses", &self.view, DType::I64, lookups, context)?;
            let tables = std::ptr::without_provenance_mut(usize::from(!self.aligned));
            return Ok(Resolver { tables, addresses: data.cast() });
        }
        validate::storage("weights", &self.view, dtype, elements, context)?;
        Ok(Resolver { tables: data, addresses: std::ptr::null() })
    }
}

#[doc(hidden)]
impl<'a> RowsMut<'a> {
    /// One `i64` address for each saved lookup, in sorted order.
    ///
    /// # Safety
    /// As for [`Rows::addressed`]. The rows must also be writable, and different rows must not overlap.
    pub unsafe fn addressed(addresses: View<'a>, aligned: bool) -> Self {
        Self(Rows { view: addresses, addressed: true, aligned })
    }

    /// The result may be written through while `self` is borrowed.
    pub fn resolver(&mut self, context: &Context, plan: &Plan, lookups: usize) -> Result<Resolver> {
        self.0.resolver(context, plan, lookups)
    }
}

/// Checked rows. With `addresses`, `tables` only stands for their alignment.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Resolver {
    pub tables: *mut u8,
    pub addresses: *const usize,
}

// SAFETY: holding addresses is harmless on any thread; using them takes an `unsafe` block.
unsafe impl Sync for Resolver {}

impl Resolver {
    /// Whether rows are reached by their addresses.
    pub fn is_addressed(&self) -> bool {
        !self.addresses.is_null()
    }

    /// Whether every four elements of every row can be moved with one access.
    pub fn is_aligned(&self, plan: &Plan) -> bool {
        plan.has_whole_quads() && self.tables.addr().is_multiple_of(ALIGNMENT)
    }

    /// The row that lies `byte` bytes into the buffer of all tables, as lookup number `lookup` reaches it.
    ///
    /// # Safety
    /// The rows must be on the CPU, and `lookup` below the count that they were checked for.
    #[inline(always)]
    pub unsafe fn row(&self, byte: usize, lookup: usize) -> *mut u8 {
        if self.is_addressed() {
            // SAFETY: the caller's promise.
            return std::ptr::with_exposed_provenance_mut(unsafe { self.addresses.add(lookup).read() });
        }
        self.tables.wrapping_add(byte)
    }
}
