//! The launchers of `keys.cu`.

use super::{Place, Saved, by_lookup};
use crate::BoundsCheck;
use crate::batch::{BatchParams, Checked, DeviceBatch};
use crate::kernels::KEYS;
use fbgemm_core::{Context, Result, View};
use fbgemm_gpu::{Grid, Pairs, Sort, Stream};

/// `Saved` in `saved.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SavedParams {
    pub header: *mut u8,
    sources: *mut u8,
    pub pairs: Pairs,
    no_row: usize,
    lookups: u32,
    source_count: u32,
    wide_keys: u32,
}

/// `Opening` in `saved.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Opening {
    header: *mut u8,
    step: *const u8,
}

impl Opening {
    pub const NONE: Self = Self { header: std::ptr::null_mut(), step: std::ptr::null() };
}

#[repr(C)]
struct Keys {
    batch: BatchParams,
    saved: SavedParams,
    opening: Opening,
    zeros: *mut u8,
    zero_words: usize,
    by_lookup: u32,
    fatal: u32,
    own_guard: u32,
}

#[repr(C)]
struct Append {
    part: SavedParams,
    merged: SavedParams,
    place: Place,
    is_first: u32,
}

#[doc(hidden)]
impl Saved<'_> {
    pub fn on_device(&self) -> SavedParams {
        let [header, sources, keys, picks] = self.parts();
        SavedParams {
            header,
            sources,
            pairs: Pairs { keys, values: picks.cast() },
            no_row: self.layout.no_row,
            lookups: self.layout.lookups as u32,
            source_count: self.layout.sources as u32,
            wide_keys: self.layout.has_wide_keys().into(),
        }
    }

    /// The sort that ends in these keys and picks, and this with the sort's input in their place.
    fn sort(&self, stream: &Stream<'_>) -> Result<(Sort, SavedParams)> {
        let sort = Sort::new(stream, self.on_device().pairs, self.layout.lookups, self.layout.key_bits())?;
        let unsorted = SavedParams { pairs: sort.input(), ..self.on_device() };
        Ok((sort, unsorted))
    }
}

/// The memory for sorting a batch's lookups, made in advance so that the work can run on a side stream.
pub struct PendingSave<'a> {
    saved: Saved<'static>,
    batch: &'a DeviceBatch,
    sort: Sort,
    params: Keys,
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
        let (sort, unsorted) = saved.sort(stream)?;
        let (zeros, zero_bytes) = sort.zeros();
        let params = Keys {
            batch: batch.params,
            saved: unsorted,
            opening: Opening { header: unsorted.header, step: step.map_or(std::ptr::null(), |step| step.as_ptr()) },
            zeros,
            zero_words: zero_bytes / 8,
            by_lookup: by_lookup(checked).into(),
            fatal: (checked.plan.bounds_check() == BoundsCheck::Fatal).into(),
            own_guard: 0,
        };
        Ok(Self { saved, batch, sort, params })
    }

    /// For the lookup's kernel to write, before [`PendingSave::follow`].
    pub fn opening(&self) -> Opening {
        self.params.opening
    }

    /// Does the work after a kernel that has written the opening and looked at every offset, and before one that takes
    /// that kernel's findings.
    ///
    /// # Safety
    /// That order must hold, and the batch and the step that `new` was given must still be borrowed.
    pub unsafe fn follow(&self, stream: &Stream<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.sort(stream, &self.params) }
    }

    /// Does the work with no help from another kernel.
    ///
    /// # Safety
    /// The batch and the step that `new` was given must still be borrowed.
    pub unsafe fn launch(&self, stream: &Stream<'_>) -> Result<()> {
        let params = Keys { batch: self.batch.second_params(), own_guard: 1, ..self.params };
        // SAFETY: the first kernel writes only the header and its guard, and does what `sort` needs.
        unsafe {
            stream.launch_untyped(KEYS.general(), "start_keys", self.batch.offsets_grid(stream), &params)?;
            self.sort(stream, &params)
        }
    }

    unsafe fn sort(&self, stream: &Stream<'_>, params: &Keys) -> Result<()> {
        // SAFETY: the kernel writes one pair per lookup and one source per bag or lookup, as the layout has them, and
        // clears what the sort needs. Callers have had the offsets looked at.
        unsafe {
            stream.launch_untyped(KEYS.general(), "make_keys", self.batch.lookups_grid(stream, 8), params)?;
            self.sort.run_zeroed(stream)
        }
    }

    /// # Safety
    /// `follow` or `launch` must have succeeded, and the context's stream must have joined its stream.
    pub unsafe fn finish(self) -> Saved<'static> {
        self.saved
    }
}

pub(super) fn merge(context: &Context, merged: &Saved<'_>, parts: &[(&Saved<'_>, Place)]) -> Result<()> {
    Stream::run(context, |stream| {
        let (sort, unsorted) = merged.sort(stream)?;
        for (i, &(part, place)) in parts.iter().enumerate() {
            let params = Append { part: part.on_device(), merged: unsorted, place, is_first: (i == 0).into() };
            let grid = Grid::covering(part.layout.lookups.max(part.layout.sources), 1024, DeviceBatch::THREADS);
            // SAFETY: the parts' places tile the merged lists.
            unsafe { stream.launch_untyped(KEYS.general(), "append_keys", grid, &params)? };
        }
        // SAFETY: every pair has been written above.
        unsafe { sort.run(stream) }
    })
}
