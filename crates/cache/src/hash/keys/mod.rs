//! The distinct rows of a batch, found on its own device.
//!
//! A forward call saves its lookups sorted by *rank*: the position of their row in the order of tables and ids. That is
//! the order of whole tables, so every sum has their bits. Ranks say nothing of slots, so rows may move before the update.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, Device, Error, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, Plan, Saved};
use fbgemm_tbe_training::Backward;
use std::sync::Arc;

/// A row of the tables.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Key {
    pub id: i64,
    pub table: u32,
    /// The number by which the batch's lookups refer to it. It is below the capacity of its list.
    pub tag: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct KeyCount {
    pub count: u32,
    /// Nonzero if the batch had a fault under `BoundsCheck::Fatal`, or got no rows in a graph. Only a GPU gets this far then.
    pub refused: u32,
}

/// Distinct keys, whose number only their device knows.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct KeyList {
    pub header: *mut KeyCount,
    pub keys: *mut Key,
}

impl KeyList {
    /// Those of a list with room for so many keys. The header takes the room of one more, before them.
    fn bytes(capacity: usize) -> usize {
        (1 + capacity) * size_of::<Key>()
    }

    pub fn refused(&self) -> *const u32 {
        self.header.wrapping_byte_add(std::mem::offset_of!(KeyCount, refused)).cast()
    }
}

/// That of a batch's distinct keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Any,
    /// Each key's tag is its rank, too. An update needs that.
    ByRank,
}

/// The rows of a batch, or of several that were merged, which are always ranked.
pub struct Keyed {
    list: Tensor,
    /// The most keys that there may be.
    pub capacity: usize,
    /// The tables whose linear indices are the ranks.
    pub plan: Arc<Plan>,
    /// Merged batches have none.
    lookups: Option<Lookups>,
}

struct Lookups {
    /// On a GPU the tag of each lookup's key, and on the CPU its row in the plan.
    indices: Tensor,
    /// They are in order.
    offsets: Tensor,
    sizes: Option<Vec<usize>>,
}

/// The tables that batches refer to.
#[derive(Debug)]
pub struct KeySpace {
    plan: Plan,
    /// Whether every index is a row. Otherwise the plan's bounds rules hold.
    any_id: bool,
    /// A GPU's plans of ranks. Graphs refer to their constants, so they are kept.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    rank_plans: Vec<Arc<Plan>>,
}

impl KeySpace {
    pub fn new(plan: &Plan, any_id: bool) -> Result<Self> {
        Ok(Self { plan: plan.to_builder().build()?, any_id, rank_plans: Vec::new() })
    }

    pub fn deduplicate(&mut self, context: &Context, batch: &Batch<'_>, order: Order) -> Result<Keyed> {
        on_device!(deduplicate(context, self, batch, order))
    }

    /// Joins saved batches, each with its keys, as if they had been one.
    pub fn merge(
        &mut self,
        context: &Context,
        calls: &[&Keyed],
        batches: &[Backward<'_>],
    ) -> Result<(Keyed, Saved<'static>, Tensor)> {
        for (call, (saved, gradient)) in calls.iter().zip(batches) {
            saved.check(context, &call.plan, gradient)?;
            call.check_device(context)?;
        }
        on_device!(merge(context, self, calls, batches))
    }
}

impl Keyed {
    pub fn list(&self) -> KeyList {
        KeyList { header: self.list.data(), keys: self.list.data::<Key>().wrapping_add(1) }
    }

    pub fn device(&self) -> Device {
        self.list.device()
    }

    pub fn check_device(&self, context: &Context) -> Result<()> {
        if self.device() != context.device() {
            return Err(Error::invalid("pending", format_args!("on {}", context.device()), self.device()));
        }
        Ok(())
    }

    fn lookups(&self) -> Result<&Lookups> {
        self.lookups.as_ref().ok_or_else(|| Error::bad_argument("pending", "`pending` is not that of one forward call"))
    }

    /// The batch, in the terms of its device.
    pub fn batch<'a>(&'a self, weights: Option<View<'a>>) -> Result<Batch<'a>> {
        self.batch_with(&self.lookups()?.indices, weights)
    }

    /// The batch with other indices.
    pub fn batch_with<'a>(&'a self, indices: &'a Tensor, weights: Option<View<'a>>) -> Result<Batch<'a>> {
        let lookups = self.lookups()?;
        Ok(Batch::from_parts(indices.view(), lookups.offsets.view(), weights, lookups.sizes.as_deref()))
    }

    /// For each lookup, the I32 that `by_tag` has for its key, or -1.
    ///
    /// # Safety
    /// `by_tag` must be on the keys' device, which is the context's, and have a value at the tag of every key.
    pub unsafe fn indices(&self, context: &Context, by_tag: *const i32) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        unsafe { on_device!(indices(context, self, by_tag)) }
    }

    /// Sorts the lookups of ranked keys. On a GPU that overlaps `look_up`.
    pub fn save<T>(
        &self,
        context: &Context,
        weights: Option<View<'_>>,
        look_up: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Saved<'static>)> {
        on_device!(save(context, self, weights, look_up))
    }

    /// The saved lookups as rows of `plan`. `by_rank` has the linear index of each key there, or -1.
    ///
    /// # Safety
    /// All must be on the context's device. `by_rank` must have room for the capacity and a value for every key, and
    /// `refused` must be readable.
    pub unsafe fn renumber<'a>(
        &self,
        context: &Context,
        saved: &'a Saved<'_>,
        plan: &Plan,
        by_rank: *const i32,
        refused: *const u32,
    ) -> Result<Saved<'a>> {
        // SAFETY: the caller's promise.
        unsafe { on_device!(renumber(context, self, saved, plan, by_rank, refused)) }
    }
}
