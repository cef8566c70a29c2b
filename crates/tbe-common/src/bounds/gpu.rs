//! The launchers of `bounds_check.cu`, and the host's side of `bounds.cuh`.

use super::repairs::describe_fault;
use super::{BoundsCheck, NAME};
use crate::batch::{BatchParams, Checked, DeviceBatch};
use crate::kernels::BOUNDS_CHECK;
use crate::plan::Feature;
use fbgemm_core::{Context, Result, View, ViewMut};
use fbgemm_gpu::{FaultSink, Stream};
use std::ptr::{null, null_mut};

/// Where a kernel counts and reports repairs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Audit {
    count: *mut u8,
    sink: FaultSink,
    report: u32,
}

impl Audit {
    /// `counter` comes from `repair_counter`.
    pub fn new(stream: &Stream<'_>, operator: &'static str, mode: BoundsCheck, counter: Option<ViewMut<'_>>) -> Self {
        Self {
            count: counter.map_or(null_mut(), |mut counter| counter.as_mut_ptr()),
            sink: stream.fault_sink(operator, describe_fault, mode == BoundsCheck::Fatal),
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
    Stream::run(context, |stream| {
        // SAFETY: the first kernel writes a feature for each of `rows` before the second reads them. The others
        // write only the two lists, at positions below their lengths.
        unsafe {
            let features = stream.scratch(rows.len() * size_of::<Feature>())?;
            let device = DeviceBatch::with_features(stream, batch, features.data())?;
            let audit = Audit::new(stream, NAME, mode, warning);
            let repair = mode != BoundsCheck::Fatal;
            let params = Check {
                batch: device.params,
                audit,
                rows: rows.as_ptr(),
                features: features.data(),
                repair: repair.into(),
            };
            stream.launch_untyped(BOUNDS_CHECK.general(), "inspect_offsets", device.offsets_grid(stream), &params)?;
            stream.launch_untyped(BOUNDS_CHECK.general(), "check_indices", device.lookups_grid(stream, 4), &params)?;
            if repair {
                stream.launch_untyped(BOUNDS_CHECK.general(), "store_offsets", device.offsets_grid(stream), &params)?;
            }
            Ok(())
        }
    })
}

impl DeviceBatch {
    /// Looks at the offsets, so that the next kernel on the stream can call `take_findings` and `in_order`.
    pub fn inspect(&self, stream: &Stream<'_>) -> Result<()> {
        let audit = Audit::new(stream, NAME, BoundsCheck::Ignore, None);
        let params = Check { batch: self.params, audit, rows: null(), features: null_mut(), repair: 0 };
        // SAFETY: without `rows` the kernel reads the offsets and writes only the guard.
        unsafe { stream.launch_untyped(BOUNDS_CHECK.general(), "inspect_offsets", self.offsets_grid(stream), &params) }
    }
}
