//! What a forward call saves for its backward call: the batch's lookups, sorted by row.
//!
//! It is one I32 tensor, laid out alike on every device (`saved.cuh` is the GPU's side):
//!
//! ```text
//! header | gradient rows | keys | positions
//! ```
//!
//! A key is a linear index: a row's number among the rows of all tables, or their count for a lookup that means no row.
//! A gradient row says where a part of the output's gradient starts, and its factor. There is one per bag, or one per
//! lookup if the lookups of a bag differ. The keys are sorted, and each has the position of its gradient row. The sort
//! is stable, so a row's gradients are always added in the order of the batch.

#[cfg(feature = "gpu")]
mod by_table;
mod cpu;
mod cpu_sort;
#[cfg(feature = "gpu")]
mod gpu;

pub use cpu::{HostSaved, Keys};
#[cfg(feature = "gpu")]
pub use gpu::{HeaderInit, KeysAfterLookup, KeysParams, PendingSave, SavedParams};

use crate::batch::{Checked, MAX_LOOKUPS};
use crate::{Plan, Pooling};
use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Device, Error, Result, Tensor, View};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct SavedHeader {
    /// The step number at the time of the forward call.
    pub step: i64,
    /// Nonzero if the batch had a fault under `BoundsCheck::Fatal`. Only a GPU gets this far with one.
    pub refused: u64,
}

#[repr(C, align(16))]
#[derive(Clone, Copy, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct GradientRow {
    /// Where the row starts in a contiguous gradient, in elements.
    pub start: usize,
    pub scale: f32,
    padding: u32,
}

/// The sizes of the parts.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub lookups: usize,
    pub gradient_rows: usize,
    /// The key of a lookup that means no row, which is the largest.
    no_row: usize,
}

impl Layout {
    fn new(plan: &Plan, lookups: usize, gradient_rows: usize) -> Self {
        Self { lookups, gradient_rows, no_row: plan.rows() }
    }

    /// The length of the tensor: in any case, for each gradient row, and for each lookup.
    pub fn words(plan: &Plan) -> [usize; 3] {
        let words = |lookups, gradient_rows| Self::new(plan, lookups, gradient_rows).byte_offsets().end / 4;
        [words(0, 0), words(0, 1) - words(0, 0), words(1, 0) - words(0, 0)]
    }

    fn key_bits(&self) -> u32 {
        self.no_row.max(1).ilog2() + 1
    }

    pub fn has_wide_keys(&self) -> bool {
        self.key_bits() > 32
    }

    fn byte_offsets(&self) -> ByteOffsets {
        let gradient_rows = size_of::<SavedHeader>();
        let keys = gradient_rows + self.gradient_rows * size_of::<GradientRow>();
        let positions = keys + self.lookups * if self.has_wide_keys() { 8 } else { 4 };
        ByteOffsets { gradient_rows, keys, positions, end: positions + self.lookups * 4 }
    }
}

/// Where the parts after the header start, and where they end.
struct ByteOffsets {
    gradient_rows: usize,
    keys: usize,
    positions: usize,
    end: usize,
}

/// What a source of rows keeps from a forward call until its backward call, such as a cache's pins.
pub type Hold = std::sync::Arc<dyn std::any::Any + Send + Sync>;

/// What a backward call needs of its forward call. It refers to neither the batch nor the tables, so the batch's
/// buffers can be refilled at once, and several forward calls can come before their backward calls.
pub struct Saved<'a> {
    data: Dense<'a>,
    layout: Layout,
    plan: u64,
    output_shape: Vec<usize>,
    hold: Option<Hold>,
    /// On a GPU, a header and keys that stand in for those of `data`.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    new_keys: Option<Tensor>,
}

impl std::fmt::Debug for Saved<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Saved({} lookups on {})", self.layout.lookups, self.data.view().device())
    }
}

/// Whether a batch has a gradient row per lookup instead of one per bag.
fn has_row_per_lookup(batch: &Checked<'_>) -> bool {
    batch.weights.is_some() || batch.plan.pooling() == Pooling::None
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Saved<'a> {
    pub fn with_hold(self, hold: Option<Hold>) -> Self {
        Self { hold, ..self }
    }

    pub fn hold(&self) -> Option<&Hold> {
        self.hold.as_ref()
    }

    /// # Safety
    /// Every part must be written before the result is used.
    unsafe fn uninit(context: &Context, plan: &Plan, layout: Layout, output_shape: Vec<usize>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let data = unsafe { context.uninit(DType::I32, &[layout.byte_offsets().end / 4])? };
        Ok(Self {
            data: Dense::Copied(data),
            layout,
            plan: plan.fingerprint(),
            output_shape,
            hold: None,
            new_keys: None,
        })
    }

    /// # Safety
    /// As for `uninit`.
    unsafe fn for_batch(context: &Context, batch: &Checked<'_>) -> Result<Self> {
        let layout =
            Layout::new(batch.plan, batch.lookups, if has_row_per_lookup(batch) { batch.lookups } else { batch.bags });
        // SAFETY: the caller's promise.
        unsafe { Self::uninit(context, batch.plan, layout, batch.output_shape.clone()) }
    }

    /// The tensor, for a framework to keep until the backward call.
    pub fn into_tensor(self, context: &Context) -> Result<Tensor> {
        match self.data {
            Dense::Copied(tensor) => Ok(tensor),
            Dense::Borrowed(view) => context.copy(view),
        }
    }

    /// Takes back what `into_tensor` gave. Kernels check every key, position and gradient row, so other contents give
    /// wrong numbers but touch nothing outside the tensors. On the CPU, where two threads with one row would be
    /// undefined behaviour, keys that are not sorted are refused.
    pub fn from_view(
        context: &Context,
        plan: &Plan,
        data: View<'a>,
        lookups: usize,
        output_shape: &[usize],
    ) -> Result<Self> {
        validate::vector("saved", &data, &[DType::I32], context)?;
        let fixed = Layout::new(plan, lookups.min(MAX_LOOKUPS), 0).byte_offsets().end;
        let gradient_rows = (data.len() * 4).saturating_sub(fixed) / size_of::<GradientRow>();
        let layout = Layout::new(plan, lookups, gradient_rows);
        if lookups.max(gradient_rows) > MAX_LOOKUPS || layout.byte_offsets().end != data.len() * 4 {
            let len = data.len();
            let sentence =
                format_args!("`saved` has {len} elements, which no forward call with {lookups} indices returns");
            return Err(Error::bad_argument("saved", sentence));
        }
        let in_place = data.is_contiguous() && data.as_ptr().addr().is_multiple_of(ALIGNMENT);
        let data = if in_place { Dense::Borrowed(data) } else { Dense::Copied(context.copy(data)?) };
        let output_shape = output_shape.to_vec();
        let saved = Self { data, layout, plan: plan.fingerprint(), output_shape, hold: None, new_keys: None };
        if context.device() == Device::Cpu && !saved.on_host()?.keys.is_sorted(context) {
            let sentence = "`saved` has a list of rows that is not sorted, so no forward call returned it";
            return Err(Error::bad_argument("saved", sentence));
        }
        Ok(saved)
    }

    /// Checks that this came from `plan` on the context's device.
    pub fn check_origin(&self, context: &Context, plan: &Plan) -> Result<()> {
        validate::device("saved", &self.data.view(), context)?;
        if self.plan != plan.fingerprint() {
            return Err(Error::bad_argument("saved", "`saved` comes from a forward call on other tables"));
        }
        Ok(())
    }

    /// As [`Saved::check_origin`], and that `gradient` belongs to it.
    pub fn check(&self, context: &Context, plan: &Plan, gradient: &View<'_>) -> Result<()> {
        self.check_origin(context, plan)?;
        check_gradient(context, gradient, &self.output_shape)
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Joins the lookups and gradients of several batches, as if they had been one. The step is the last one's.
    pub fn merge(context: &Context, plan: &Plan, parts: &[(&Saved<'_>, View<'_>)]) -> Result<(Saved<'static>, Tensor)> {
        let Some((_, first)) = parts.first() else { return Err(Error::bad_argument("batches", "`batches` is empty")) };
        let mut located = Vec::new();
        let mut end = MergeOffsets::default();
        for &(saved, gradient) in parts {
            saved.check(context, plan, &gradient)?;
            validate::dtype("grad_output", &gradient, &[first.dtype()])?;
            located.push((saved, end));
            end.lookups += saved.layout.lookups;
            end.gradient_rows += saved.layout.gradient_rows;
            end.elements = end.elements.saturating_add(gradient.len());
        }
        if end.lookups.max(end.gradient_rows) > MAX_LOOKUPS {
            let count = end.lookups.max(end.gradient_rows);
            let sentence =
                format_args!("`batches` have {count} indices or bags in all, and the limit is {MAX_LOOKUPS}");
            return Err(Error::bad_argument("batches", sentence));
        }
        let layout = Layout::new(plan, end.lookups, end.gradient_rows);
        // SAFETY: the parts' gradients tile this, and each is copied below.
        let mut gradient = unsafe { context.uninit(first.dtype(), &[end.elements])? };
        // SAFETY: `merge` writes every part.
        let merged = unsafe { Saved::uninit(context, plan, layout, vec![end.elements])? };
        for ((_, part), (_, offsets)) in parts.iter().zip(&located) {
            context.copy_into(*part, gradient.view_mut().slice(offsets.elements, part.len())?)?;
        }
        on_device!(merge(context, &merged, &located))?;
        Ok((merged, gradient))
    }

    /// The address of a byte of the tensor.
    fn pointer<T>(&self, byte_offset: usize) -> *mut T {
        self.data.view().as_ptr().cast_mut().wrapping_add(byte_offset).cast()
    }
}

/// Where one batch's lookups, gradient rows and gradient elements start among those of merged batches.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct MergeOffsets {
    lookups: usize,
    gradient_rows: usize,
    elements: usize,
}

/// Checks the gradient of an output with this shape.
pub fn check_gradient(context: &Context, gradient: &View<'_>, output_shape: &[usize]) -> Result<()> {
    validate::device("grad_output", gradient, context)?;
    validate::dtype("grad_output", gradient, validate::FLOATS)?;
    validate::shape("grad_output", gradient, output_shape)
}
