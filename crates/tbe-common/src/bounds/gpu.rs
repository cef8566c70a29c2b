//! The launchers of `bounds_check.cu`, and the host's side of `bounds.cuh`.

use super::{BoundsCheck, NAME, describe_fault};
use crate::batch::{BatchParams, Checked, DeviceBatch};
use crate::kernels::BOUNDS_CHECK;
use crate::plan::Feature;
use fbgemm_core::{Context, Result, View, ViewMut};
use fbgemm_gpu::{FaultSink, FaultSite, Queue};
use std::ptr::{null, null_mut};

static SITE: FaultSite = FaultSite { operator: NAME, describe: describe_fault };

/// Where a kernel counts and reports repairs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Audit {
    count: *mut u8,
    sink: FaultSink,
    report: u32,
}

impl Audit {
    /// `counter` comes from `repair_counter`, and `site` words its faults with `describe_fault`.
    pub fn new(queue: &Queue<'_>, site: &'static FaultSite, mode: BoundsCheck, counter: Option<ViewMut<'_>>) -> Self {
        Self {
            count: counter.map_or(null_mut(), |mut counter| counter.as_mut_ptr()),
            sink: queue.fault_sink(site, mode == BoundsCheck::Fatal),
            report: matches!(mode, BoundsCheck::Fatal | BoundsCheck::Warning).into(),
        }
    }
}

#[repr(C)]
struct Check {
    batch: BatchParams,
    audit: Audit,
    rows: *const u8,
    features: *mut Feature,
    repair: u32,
}

/// # Safety
/// The batch's indices and offsets must be exclusively borrowed by the caller.
pub(super) unsafe fn repair(
    context: &Context,
    batch: &Checked<'_>,
    rows: View<'_>,
    mode: BoundsCheck,
    warning: Option<ViewMut<'_>>,
) -> Result<()> {
    Queue::run(context, |queue| {
        // SAFETY: the first kernel writes a feature for each of `rows` before the second reads them. The others
        // write only the two lists, at positions below their lengths.
        unsafe {
            let features = queue.scratch(rows.len() * size_of::<Feature>())?;
            let device = DeviceBatch::with_features(queue, batch, features.data())?;
            let (audit, repair) = (Audit::new(queue, &SITE, mode, warning), mode != BoundsCheck::Fatal);
            let params = Check {
                batch: device.params,
                audit,
                rows: rows.as_ptr(),
                features: features.data(),
                repair: repair.into(),
            };
            queue.launch(BOUNDS_CHECK.general(), "inspect_offsets", device.offsets_grid(queue), &params)?;
            queue.launch(BOUNDS_CHECK.general(), "check_indices", device.lookups_grid(queue, 4), &params)?;
            if repair {
                queue.launch(BOUNDS_CHECK.general(), "store_offsets", device.offsets_grid(queue), &params)?;
            }
            Ok(())
        }
    })
}

impl DeviceBatch {
    /// Looks at the offsets, so that the next kernel on the queue can call `take_findings` and `in_order`.
    pub fn inspect(&self, queue: &Queue<'_>) -> Result<()> {
        let audit = Audit::new(queue, &SITE, BoundsCheck::Ignore, None);
        let params = Check { batch: self.params, audit, rows: null(), features: null_mut(), repair: 0 };
        // SAFETY: without `rows` the kernel reads the offsets and writes only the guard.
        unsafe { queue.launch(BOUNDS_CHECK.general(), "inspect_offsets", self.offsets_grid(queue), &params) }
    }
}
