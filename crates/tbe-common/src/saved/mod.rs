//! What a forward call saves for its backward call: the batch's lookups, sorted by row.
//!
//! It is one I32 tensor, laid out alike on every device (`saved.cuh` is the GPU's side):
//!
//! ```text
//! header | sources | keys | picks
//! ```
//!
//! A key is a row's number among the rows of all tables, or their count for a lookup that means no row. A source is
//! a row of the output's gradient with its factor: one per bag, or one per lookup if the lookups of a bag differ.
//! A pick is the number of a lookup's source. The sort is stable, so a row's gradients are always added in the
//! order of the batch.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

pub use cpu::{HostSaved, Keys};
#[cfg(feature = "gpu")]
pub use gpu::{Opening, PendingSave, SavedParams};

use crate::batch::{Checked, MAX_LOOKUPS};
use crate::{Plan, Pooling};
use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Device, Error, Result, Tensor, View};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    /// The step number at the time of the forward call.
    pub step: i64,
    /// Nonzero if the batch had a fault under `BoundsCheck::Fatal`. Only a GPU gets this far with one.
    pub refused: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Source {
    /// Where the row starts in a contiguous gradient, in elements.
    pub gradient: usize,
    pub scale: f32,
    unused: u32,
}

/// The sizes of the parts.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub lookups: usize,
    pub sources: usize,
    /// The key of a lookup that means no row, which is the largest.
    no_row: usize,
}

impl Layout {
    fn new(plan: &Plan, lookups: usize, sources: usize) -> Self {
        Self { lookups, sources, no_row: plan.rows() }
    }

    /// The length of the tensor: in any case, for each source, and for each lookup.
    pub fn words(plan: &Plan) -> [usize; 3] {
        let words = |lookups, sources| Self::new(plan, lookups, sources).borders()[3] / 4;
        [words(0, 0), words(0, 1) - words(0, 0), words(1, 0) - words(0, 0)]
    }

    fn key_bits(&self) -> u32 {
        self.no_row.max(1).ilog2() + 1
    }

    pub fn has_wide_keys(&self) -> bool {
        self.key_bits() > 32
    }

    /// Where the sources, keys and picks start, and where they end, in bytes.
    fn borders(&self) -> [usize; 4] {
        let keys = size_of::<Header>() + self.sources * size_of::<Source>();
        let picks = keys + self.lookups * if self.has_wide_keys() { 8 } else { 4 };
        [size_of::<Header>(), keys, picks, picks + self.lookups * 4]
    }
}

/// What a source of rows keeps from a forward call until its backward call, such as a cache's lease.
pub type Hold = std::sync::Arc<dyn std::any::Any + Send + Sync>;

/// What a backward call needs of its forward call. It refers to neither the batch nor the tables, so the batch's
/// buffers can be refilled at once, and several forward calls can come before their backward calls.
pub struct Saved<'a> {
    data: Dense<'a>,
    layout: Layout,
    plan: u64,
    output_shape: Vec<usize>,
    hold: Option<Hold>,
}

impl std::fmt::Debug for Saved<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Saved({} lookups on {})", self.layout.lookups, self.data.view().device())
    }
}

/// Whether a batch has a source per lookup instead of one per bag.
fn by_lookup(batch: &Checked<'_>) -> bool {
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
        let data = unsafe { context.uninit(DType::I32, &[layout.borders()[3] / 4])? };
        Ok(Self { data: Dense::Copied(data), layout, plan: plan.fingerprint(), output_shape, hold: None })
    }

    /// # Safety
    /// As for `uninit`.
    unsafe fn for_batch(context: &Context, batch: &Checked<'_>) -> Result<Self> {
        let layout = Layout::new(batch.plan, batch.lookups, if by_lookup(batch) { batch.lookups } else { batch.bags });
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

    /// Takes back what `into_tensor` gave. Kernels check every key, pick and source, so other contents give wrong
    /// numbers but touch nothing outside the tensors. On the CPU, where two threads with one row would be undefined
    /// behaviour, keys that are not sorted are refused.
    pub fn from_view(
        context: &Context,
        plan: &Plan,
        data: View<'a>,
        lookups: usize,
        output_shape: &[usize],
    ) -> Result<Self> {
        validate::vector("saved", &data, &[DType::I32], context)?;
        let fixed = Layout::new(plan, lookups.min(MAX_LOOKUPS), 0).borders()[3];
        let sources = (data.len() * 4)
            .checked_sub(fixed)
            .filter(|_| lookups <= MAX_LOOKUPS)
            .map(|rest| rest / size_of::<Source>());
        let layout =
            sources.filter(|&sources| sources <= MAX_LOOKUPS).map(|sources| Layout::new(plan, lookups, sources));
        let Some(layout) = layout.filter(|layout| layout.borders()[3] == data.len() * 4) else {
            let expected = format_args!("what a forward call with {lookups} indices returned");
            return Err(Error::invalid("saved", expected, format_args!("{} long", data.len())));
        };
        let in_place = data.is_contiguous() && data.as_ptr().addr().is_multiple_of(ALIGNMENT);
        let data = if in_place { Dense::Borrowed(data) } else { Dense::Copied(context.copy(data)?) };
        let saved = Self { data, layout, plan: plan.fingerprint(), output_shape: output_shape.to_vec(), hold: None };
        if context.device() == Device::Cpu && !saved.on_host()?.keys.is_sorted(context) {
            return Err(Error::invalid("saved", "what a forward call returned", "a list of rows that is not sorted"));
        }
        Ok(saved)
    }

    /// Checks that this came from `plan` on the context's device.
    pub fn check_origin(&self, context: &Context, plan: &Plan) -> Result<()> {
        validate::device("saved", &self.data.view(), context)?;
        if self.plan != plan.fingerprint() {
            return Err(Error::invalid("saved", "from a forward call on these tables", "from one on others"));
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
        let Some((_, first)) = parts.first() else { return Err(Error::invalid("batches", "one or more", "none")) };
        let mut places = Vec::new();
        let mut end = Place::default();
        for (saved, gradient) in parts {
            saved.check(context, plan, gradient)?;
            validate::dtype("grad_output", gradient, &[first.dtype()])?;
            places.push(end);
            end.lookups += saved.layout.lookups;
            end.sources += saved.layout.sources;
            end.gradient = end.gradient.saturating_add(gradient.len());
        }
        if end.lookups.max(end.sources) > MAX_LOOKUPS {
            return Err(Error::invalid("batches", format_args!("at most {MAX_LOOKUPS} lookups in all"), end.lookups));
        }
        // SAFETY: the parts tile both tensors, and each is copied to its place below.
        let (mut gradient, merged) = unsafe {
            let layout = Layout::new(plan, end.lookups, end.sources);
            (context.uninit(first.dtype(), &[end.gradient])?, Saved::uninit(context, plan, layout, vec![end.gradient])?)
        };
        for ((_, part), place) in parts.iter().zip(&places) {
            context.copy_into(*part, gradient.view_mut().slice(place.gradient, part.len())?)?;
        }
        let parts: Vec<_> = parts.iter().map(|(saved, _)| *saved).zip(places).collect();
        on_device!(merge(context, &merged, &parts))?;
        Ok((merged, gradient))
    }

    /// The addresses of the header, the sources, the keys and the picks.
    fn parts(&self) -> [*mut u8; 4] {
        let [sources, keys, picks, _] = self.layout.borders();
        let data = self.data.view().as_ptr().cast_mut();
        [0, sources, keys, picks].map(|start| data.wrapping_add(start))
    }
}

/// Where one batch's lookups, sources and gradient start among those of merged batches.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Place {
    lookups: usize,
    sources: usize,
    gradient: usize,
}

/// Checks the gradient of an output with this shape.
pub fn check_gradient(context: &Context, gradient: &View<'_>, output_shape: &[usize]) -> Result<()> {
    validate::device("grad_output", gradient, context)?;
    validate::dtype("grad_output", gradient, validate::FLOATS)?;
    validate::shape("grad_output", gradient, output_shape)
}
