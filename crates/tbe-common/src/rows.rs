//! How kernels reach the rows of a table, and those of its optimizer state. `rows.cuh` is the GPU's side.

use crate::Plan;
use crate::plan::TableLayout;
use crate::table_types::row_len;
use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Device, Error, Result, View, ViewMut};
use std::ptr::{null, null_mut};

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("rows.cuh", types(TableLayout, Resolver));

/// The rows that a lookup reads: the buffer of all tables, which converts into this.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a>(Form<'a>);

/// The rows that an update writes: the buffer of all tables, which converts into this.
#[derive(Debug)]
pub struct RowsMut<'a>(Rows<'a>);

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Flat(View<'a>),
    Split { buffers: [View<'a>; 2], placement: &'a Placement },
    Addressed { addresses: View<'a>, aligned: bool },
}

impl<'a, T: Into<View<'a>>> From<T> for Rows<'a> {
    fn from(tables: T) -> Self {
        Self(Form::Flat(tables.into()))
    }
}

impl<'a, T: Into<ViewMut<'a>>> From<T> for RowsMut<'a> {
    fn from(tables: T) -> Self {
        Self(tables.into().into_view().into())
    }
}

/// What a set of rows holds: the weights, or one slot of the optimizer's state.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    /// Its name in errors.
    pub name: &'static str,
    pub dtype: DType,
    /// The elements of all tables.
    pub len: usize,
}

impl Plane {
    pub fn weights(plan: &Plan) -> Self {
        Self { name: "weights", dtype: plan.table_dtype(), len: plan.elements() }
    }
}

/// Divides a plan's tables between two buffers. Each has its own tables one after another, in the plan's order.
#[derive(Debug)]
pub struct Placement {
    weights: Division,
    /// That of state with a value per element, whose rows never have parameters.
    state: Division,
    plan: u64,
}

/// Where the tables of one plane are.
#[derive(Debug)]
struct Division {
    locations: Vec<TableLocation>,
    elements: [usize; 2],
    #[cfg(feature = "gpu")]
    constants: fbgemm_gpu::Constants,
}

/// A table's buffer, and where it starts there, in elements.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct TableLocation {
    buffer: usize,
    start: usize,
}

impl Placement {
    /// `in_second` says for each table whether the second buffer has it.
    pub fn new(plan: &Plan, in_second: &[bool]) -> Result<Self> {
        if in_second.len() != plan.tables().len() {
            let sentence = format_args!("there are {} `locations` for {} tables", in_second.len(), plan.tables().len());
            return Err(Error::bad_argument("locations", sentence));
        }
        Ok(Self {
            weights: Division::new(plan, in_second, plan.table_dtype()),
            state: Division::new(plan, in_second, DType::F32),
            plan: plan.fingerprint(),
        })
    }

    /// The division of a plane with a value per element of this plan's tables.
    fn of(&self, plan: &Plan, plane: Plane) -> Option<&Division> {
        let division = if plane.dtype == plan.table_dtype() { &self.weights } else { &self.state };
        (plan.fingerprint() == self.plan && division.elements.iter().sum::<usize>() == plane.len).then_some(division)
    }
}

impl Division {
    fn new(plan: &Plan, in_second: &[bool], dtype: DType) -> Self {
        let mut elements = [0; 2];
        let mut locations = Vec::new();
        for (table, &second) in plan.tables().iter().zip(in_second) {
            let buffer = usize::from(second);
            locations.push(TableLocation { buffer, start: elements[buffer] });
            elements[buffer] += table.rows * row_len(dtype, table.dim);
        }
        Self {
            locations,
            elements,
            #[cfg(feature = "gpu")]
            constants: Default::default(),
        }
    }

    /// The list of locations, where the context's device can read it.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    fn locations(&self, context: &Context) -> Result<*const TableLocation> {
        #[cfg(feature = "gpu")]
        if context.device() != Device::Cpu {
            let stream = fbgemm_gpu::Stream::open(context)?;
            let (locations, _) = self.constants.get(&stream, "locations", || (self.locations.clone(), ()))?;
            return Ok(locations);
        }
        Ok(self.locations.as_ptr())
    }
}

#[doc(hidden)]
impl<'a> Rows<'a> {
    /// Tables in two buffers. A GPU looks such rows up only through a cache.
    pub fn split(buffers: [View<'a>; 2], placement: &'a Placement) -> Self {
        Self(Form::Split { buffers, placement })
    }

    /// Rows that live elsewhere, such as in a cache: one `i64` address for each index of the batch.
    ///
    /// # Safety
    /// Each address must be that of the row which its index means after the bounds rules, readable during `'a` by
    /// the context's device, with any padding that the row has. Those of skipped lookups are not used. If `aligned`,
    /// each must be a multiple of the largest power of two up to 16 that divides the bytes of its row.
    pub unsafe fn addressed(addresses: View<'a>, aligned: bool) -> Self {
        Self(Form::Addressed { addresses, aligned })
    }

    pub fn is_addressed(&self) -> bool {
        matches!(self.0, Form::Addressed { .. })
    }

    /// Whether the buffers start on a multiple of 16 bytes, or the addresses are promised to be aligned.
    pub fn is_aligned(&self) -> bool {
        let is_aligned = |buffer: &View<'_>| buffer.as_ptr().addr().is_multiple_of(ALIGNMENT);
        match &self.0 {
            Form::Flat(tables) => is_aligned(tables),
            Form::Split { buffers, .. } => buffers.iter().all(is_aligned),
            Form::Addressed { aligned, .. } => *aligned,
        }
    }

    /// For a lookup in the plan's weights.
    pub fn resolver(&self, context: &Context, plan: &Plan, lookups: usize) -> Result<Resolver> {
        if matches!(self.0, Form::Split { .. }) && context.device() != Device::Cpu {
            let sentence = "`weights` are in two buffers, which a GPU can look up only through a cache";
            return Err(Error::bad_argument("weights", sentence));
        }
        self.resolver_of(context, Some(plan), Plane::weights(plan), lookups)
    }

    /// Rows in two buffers need the plan.
    pub fn resolver_of(
        &self,
        context: &Context,
        plan: Option<&Plan>,
        plane: Plane,
        lookups: usize,
    ) -> Result<Resolver> {
        match self.0 {
            Form::Flat(tables) => {
                validate::storage(plane.name, &tables, plane.dtype, plane.len, context)?;
                Ok(Resolver { tables: tables.as_ptr().cast_mut(), ..Resolver::NONE })
            }
            Form::Split { buffers, placement } => {
                let Some(division) = plan.and_then(|plan| placement.of(plan, plane)) else {
                    let sentence = format_args!("the two buffers of `{}` were laid out for other tables", plane.name);
                    return Err(Error::bad_argument(plane.name, sentence));
                };
                for (buffer, len) in buffers.iter().zip(division.elements) {
                    validate::storage(plane.name, buffer, plane.dtype, len, context)?;
                }
                let [tables, second] = buffers.map(|buffer| buffer.as_ptr().cast_mut());
                Ok(Resolver { tables, second, locations: division.locations(context)?, addresses: null() })
            }
            Form::Addressed { addresses, .. } => {
                validate::storage("addresses", &addresses, DType::I64, lookups, context)?;
                Ok(Resolver { addresses: addresses.as_ptr().cast(), ..Resolver::NONE })
            }
        }
    }
}

#[doc(hidden)]
impl<'a> RowsMut<'a> {
    /// Tables in two buffers.
    pub fn split(buffers: [ViewMut<'a>; 2], placement: &'a Placement) -> Self {
        Self(Rows::split(buffers.map(ViewMut::into_view), placement))
    }

    /// One `i64` address for each saved lookup, in sorted order.
    ///
    /// # Safety
    /// As for [`Rows::addressed`]. The rows must also be writable, and different rows must not overlap.
    pub unsafe fn addressed(addresses: View<'a>, aligned: bool) -> Self {
        Self(Rows(Form::Addressed { addresses, aligned }))
    }

    /// The same rows, for a shorter time.
    pub fn reborrow(&mut self) -> RowsMut<'_> {
        RowsMut(self.0)
    }

    /// As [`Rows::is_aligned`].
    pub fn is_aligned(&self) -> bool {
        self.0.is_aligned()
    }

    /// The result may be written through while `self` is borrowed.
    pub fn resolver(&mut self, context: &Context, plan: &Plan, plane: Plane, lookups: usize) -> Result<Resolver> {
        self.0.resolver_of(context, Some(plan), plane, lookups)
    }
}

/// Checked rows: in the buffer `tables`, or divided between that and `second` by `locations`, or at `addresses`,
/// which has one for each lookup. What is not in use is null.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[allow(missing_docs)]
pub struct Resolver {
    pub tables: *mut u8,
    addresses: *const usize,
    second: *mut u8,
    locations: *const TableLocation,
}

// SAFETY: holding addresses is harmless on any thread; using them takes an `unsafe` block.
unsafe impl Sync for Resolver {}

impl Resolver {
    /// Stands for a slot that the optimizer does not have.
    pub const NONE: Self = Self { tables: null_mut(), addresses: null(), second: null_mut(), locations: null() };

    /// Whether this is other than [`Resolver::NONE`].
    pub fn exists(&self) -> bool {
        !self.tables.is_null() || self.is_addressed()
    }

    /// Whether rows are reached by their addresses.
    pub fn is_addressed(&self) -> bool {
        !self.addresses.is_null()
    }

    /// Whether all rows are in one buffer, in the plan's order.
    pub fn is_flat(&self) -> bool {
        self.addresses.is_null() && self.locations.is_null()
    }

    /// One table's rows, which have a value of this type for each column, or else just one.
    ///
    /// # Safety
    /// The rows must have been checked on the CPU for this plan, of whose tables this must be one.
    pub unsafe fn table(&self, plan: &Plan, table: &TableLayout, dtype: DType, per_element: bool) -> TableRows {
        let size = dtype.size();
        if !per_element {
            return self.flat_table(table.first_row * size, size);
        }
        let rows = self.flat_table(table.start_in(dtype) * size, row_len(dtype, table.dim) * size);
        if self.locations.is_null() {
            return rows;
        }
        // Tables without rows share their first row with the next, and nothing is read from them.
        let index = plan.table_layouts().partition_point(|other| other.first_row <= table.first_row) - 1;
        // SAFETY: the placement has a location for each of the plan's tables.
        let location = unsafe { self.locations.add(index).read() };
        TableRows { first: [self.tables, self.second][location.buffer].wrapping_add(location.start * size), ..rows }
    }

    /// The rows of a table that starts `start` bytes into the buffer of all tables.
    pub fn flat_table(&self, start: usize, row_bytes: usize) -> TableRows {
        TableRows { first: self.tables.wrapping_add(start), row_bytes, addresses: self.addresses }
    }
}

/// The rows of one table on the CPU.
#[derive(Clone, Copy)]
pub struct TableRows {
    first: *mut u8,
    row_bytes: usize,
    addresses: *const usize,
}

impl TableRows {
    /// Stands for a slot that the optimizer does not have. All its rows are null.
    pub const NONE: Self = Self { first: null_mut(), row_bytes: 0, addresses: null() };

    /// Whether rows are reached by their addresses.
    pub fn is_addressed(&self) -> bool {
        !self.addresses.is_null()
    }

    /// Where a row would be if rows are not reached by their addresses.
    #[inline(always)]
    pub fn in_buffer(&self, row: usize) -> *mut u8 {
        self.first.wrapping_add(row.wrapping_mul(self.row_bytes))
    }

    /// A row, as the lookup at `position` reaches it.
    ///
    /// # Safety
    /// The rows must be on the CPU, and `position` below the count that they were checked for.
    #[inline(always)]
    pub unsafe fn row(&self, row: usize, position: usize) -> *mut u8 {
        if self.is_addressed() {
            // SAFETY: the caller's promise.
            return std::ptr::with_exposed_provenance_mut(unsafe { self.addresses.add(position).read() });
        }
        self.in_buffer(row)
    }
}
