//! The launchers of `keys.cu`.

use super::by_table::TableSort;
use super::{GradientRow, Layout, MergeOffsets, Saved, SavedHeader, has_row_per_lookup};
use crate::batch::{BatchParams, Checked, DeviceBatch};
use crate::{BoundsCheck, Plan};
use fbgemm_codegen::{DeviceType, Kernel, Variant, header};
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Context, DType, Error, Result, View};
use fbgemm_gpu::{Pairs, Sort, Stream, grid_stride_blocks};
use std::ptr::{null, null_mut};

header!("saved.cuh", types(SavedParams, HeaderInit));
header!("keys.cuh", types(KeysParams), constants(KEYS_PER_THREAD));

const THREADS: u32 = DeviceBatch::THREADS;
const KEYS_PER_THREAD: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct SavedParams {
    header: *mut SavedHeader,
    gradient_rows: *mut GradientRow,
    pub keys: *mut u8,
    positions: *mut u32,
    /// The key of a lookup that means no row.
    no_row: usize,
    lookups: u32,
    gradient_row_count: u32,
    wide_keys: u32,
}

/// Has one thread of the first kernel on a batch write the header. Both pointers may be null.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct HeaderInit {
    header: *mut SavedHeader,
    step: *const i64,
}

impl HeaderInit {
    pub const NONE: Self = Self { header: null_mut(), step: null() };
}

#[derive(Kernel)]
#[kernel(file = "keys.cu", constants(THREADS))]
#[entry(start_keys(KeysParams), threads = THREADS)]
#[entry(finish_keys(KeysParams), threads = THREADS)]
#[entry(append_keys(AppendParams), threads = THREADS)]
struct KeysKernel;

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct KeysParams {
    batch: BatchParams,
    /// Its keys and positions are the sort's input.
    saved: SavedParams,
    pub header_init: HeaderInit,
    /// What the sort needs cleared.
    zeros: *mut u64,
    zero_words: usize,
    /// Whether there is a gradient row per lookup instead of one per bag.
    per_lookup: u32,
    fatal: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct AppendParams {
    part: SavedParams,
    merged: SavedParams,
    offsets: MergeOffsets,
    is_first: u32,
}

#[doc(hidden)]
impl Saved<'_> {
    pub fn on_device(&self) -> SavedParams {
        let offsets = self.layout.byte_offsets();
        let (header, keys) = match &self.new_keys {
            Some(new) => (new.data(), new.data::<u8>().wrapping_add(size_of::<SavedHeader>())),
            None => (self.pointer(0), self.pointer(offsets.keys)),
        };
        SavedParams {
            header,
            gradient_rows: self.pointer(offsets.gradient_rows),
            keys,
            positions: self.pointer(offsets.positions),
            no_row: self.layout.no_row,
            lookups: self.layout.lookups as u32,
            gradient_row_count: self.layout.gradient_rows as u32,
            wide_keys: self.layout.has_wide_keys().into(),
        }
    }

    /// The same lookups in the same order, as rows of `plan`, and the address of their header. A GPU's update needs only
    /// that equal keys are neighbours.
    ///
    /// # Safety
    /// The header and every key, which has 32 bits, must be written before the result is used.
    pub unsafe fn with_new_keys(&self, context: &Context, plan: &Plan) -> Result<(Saved<'_>, *mut SavedHeader)> {
        let layout = Layout { no_row: plan.rows(), ..self.layout };
        if layout.has_wide_keys() || self.layout.has_wide_keys() {
            return Err(Error::invalid("plan", "of fewer than 2^32 rows", plan.rows().max(self.layout.no_row)));
        }
        // SAFETY: the caller's promise.
        let new_keys = unsafe { context.uninit(DType::U8, &[size_of::<SavedHeader>() + 4 * layout.lookups])? };
        let header = new_keys.data();
        let saved = Saved {
            data: Dense::Borrowed(self.data.view()),
            layout,
            plan: plan.fingerprint(),
            output_shape: self.output_shape.clone(),
            hold: None,
            new_keys: Some(new_keys),
        };
        Ok((saved, header))
    }

    /// The sort that ends in these keys and positions.
    fn sort(&self, stream: &Stream<'_>) -> Result<Sort> {
        let SavedParams { keys, positions, .. } = self.on_device();
        Sort::new(stream, Pairs { keys, values: positions }, self.layout.lookups, self.layout.key_bits())
    }

    /// This with the sort's input for its keys and positions.
    fn unsorted(&self, sort: &Sort) -> SavedParams {
        let Pairs { keys, values } = sort.input();
        SavedParams { keys, positions: values, ..self.on_device() }
    }
}

/// The memory for sorting a batch's lookups, made in advance so that the work can run on a side stream.
pub struct PendingSave<'a> {
    saved: Saved<'static>,
    batch: &'a DeviceBatch,
    method: Method,
    params: KeysParams,
}

enum Method {
    /// `make_keys`, and one sort of all tables together.
    Together(Sort),
    ByTable(Box<TableSort>),
}

/// The work of a [`PendingSave`] for a lookup that does it itself, in fewer launches. Its kernel writes the header and
/// looks at every offset, the next one calls `make_keys`, and then comes [`Sort::run_zeroed`].
pub struct KeysAfterLookup<'a> {
    pub params: KeysParams,
    /// Those of the second kernel.
    pub blocks: usize,
    pub sort: &'a Sort,
}

impl<'a> PendingSave<'a> {
    /// `step` has been checked to be one I64 on the device.
    pub fn new(
        stream: &Stream<'_>,
        checked: &Checked<'_>,
        batch: &'a DeviceBatch,
        step: Option<View<'_>>,
    ) -> Result<Self> {
        // SAFETY: the only way to the result is `finish`, whose caller promises that it has been filled.
        let saved = unsafe { Saved::for_batch(stream.context(), checked)? };
        let step = step.map_or(null(), |step| step.as_ptr().cast());
        let header_init = HeaderInit { header: saved.on_device().header, step };
        let method = if TableSort::suits(stream, checked) {
            Method::ByTable(Box::new(TableSort::new(stream, checked, batch, saved.on_device(), header_init)?))
        } else {
            Method::Together(saved.sort(stream)?)
        };
        let (unsorted, (zeros, zero_bytes)) = match &method {
            Method::Together(sort) => (saved.unsorted(sort), sort.zeros()),
            Method::ByTable(_) => (saved.on_device(), (null_mut(), 0)),
        };
        let params = KeysParams {
            batch: batch.params,
            saved: unsorted,
            header_init,
            zeros: zeros.cast(),
            zero_words: zero_bytes / 8,
            per_lookup: has_row_per_lookup(checked).into(),
            fatal: (checked.plan.bounds_check() == BoundsCheck::Fatal).into(),
        };
        Ok(Self { saved, batch, method, params })
    }

    /// For [`Stream::compile_beside`].
    pub fn variants(&self) -> [Variant; 2] {
        match &self.method {
            Method::Together(sort) => [sort.variant(), KeysKernel.start_keys().variant],
            Method::ByTable(sort) => sort.variants(),
        }
    }

    /// For [`Stream::overlap`]. The sort by table needs a block for each tile.
    pub fn side_blocks_per_sm(&self) -> usize {
        match self.method {
            Method::Together(_) => 2,
            Method::ByTable(_) => 1024,
        }
    }

    /// None for a sort by table, which makes its own keys.
    pub fn after_lookup(&self, stream: &Stream<'_>) -> Option<KeysAfterLookup<'_>> {
        let Method::Together(sort) = &self.method else { return None };
        Some(KeysAfterLookup { params: self.params, blocks: self.batch.lookup_blocks(stream, KEYS_PER_THREAD), sort })
    }

    /// Does the work with no help from another kernel, so on any stream.
    ///
    /// # Safety
    /// The batch and the step that `new` was given must still be borrowed.
    pub unsafe fn launch(&self, stream: &Stream<'_>) -> Result<()> {
        let sort = match &self.method {
            Method::Together(sort) => sort,
            // SAFETY: the caller's promise.
            Method::ByTable(sort) => return unsafe { sort.launch(stream) },
        };
        let params = KeysParams { batch: self.batch.side_stream_params(), ..self.params };
        // SAFETY: the first kernel writes only the header and its flag buffer, and looks at every offset. The second
        // writes one pair per lookup and one gradient row per bag or lookup, as the layout has them, and clears what
        // the sort needs.
        unsafe {
            stream.launch(KeysKernel.start_keys(), self.batch.offset_blocks(stream), &params)?;
            stream.launch(KeysKernel.finish_keys(), self.batch.lookup_blocks(stream, KEYS_PER_THREAD), &params)?;
            sort.run_zeroed(stream)
        }
    }

    /// # Safety
    /// The work must have been launched, in either way, and the context's stream must wait for the one that it ran on.
    pub unsafe fn finish(self) -> Saved<'static> {
        self.saved
    }
}

pub(super) fn merge(context: &Context, merged: &Saved<'_>, parts: &[(&Saved<'_>, MergeOffsets)]) -> Result<()> {
    Stream::run(context, |stream| {
        let sort = merged.sort(stream)?;
        let unsorted = merged.unsorted(&sort);
        for (i, &(part, offsets)) in parts.iter().enumerate() {
            let params = AppendParams { part: part.on_device(), merged: unsorted, offsets, is_first: (i == 0).into() };
            let blocks = grid_stride_blocks(part.layout.lookups.max(part.layout.gradient_rows), 4 * THREADS as usize);
            // SAFETY: the parts' offsets tile the merged lists.
            unsafe { stream.launch(KeysKernel.append_keys(), blocks, &params)? };
        }
        // SAFETY: every pair has been written above.
        unsafe { sort.run(stream) }
    })
}
