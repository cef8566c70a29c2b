//! The launchers of `bounds_check.cu`, and the host's side of `bounds.cuh`.

use super::errors::describe_fault;
use super::{BoundsCheck, NAME};
use crate::batch::{BatchParams, Checked, DeviceBatch};
use crate::plan::Feature;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{Context, Result, View, ViewMut};
use fbgemm_gpu::{FaultSink, Scratch, Stream};
use std::ptr::{null, null_mut};

header!("bounds.cuh", types(BoundsReport), constants(CHECKED_PER_THREAD));

/// The indices that a thread checks at a time.
const CHECKED_PER_THREAD: usize = 4;

/// Where a kernel counts and reports bad indices and offsets.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct BoundsReport {
    /// May be null.
    count: *mut u64,
    sink: FaultSink,
    uses_sink: u32,
}

impl BoundsReport {
    /// `counter` comes from `warning_counter`.
    pub fn new(stream: &Stream<'_>, operator: &'static str, mode: BoundsCheck, counter: Option<ViewMut<'_>>) -> Self {
        Self {
            count: counter.map_or(null_mut(), |mut counter| counter.as_mut_ptr().cast()),
            sink: stream.fault_sink(operator, describe_fault, mode == BoundsCheck::Fatal),
            uses_sink: matches!(mode, BoundsCheck::Fatal | BoundsCheck::Warning).into(),
        }
    }
}

#[derive(Kernel)]
#[kernel(file = "bounds_check.cu", constants(THREADS = DeviceBatch::THREADS))]
#[entry(inspect_offsets(BoundsCheckParams), threads = DeviceBatch::THREADS)]
#[entry(check_indices(BoundsCheckParams), threads = DeviceBatch::THREADS)]
struct BoundsCheckKernel;

#[repr(C)]
#[derive(DeviceType)]
struct BoundsCheckParams {
    batch: BatchParams,
    report: BoundsReport,
    /// Per feature, as the caller has them. Null if only the offsets are to be checked.
    rows: *const i64,
    /// Made from `rows`.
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
        // SAFETY: both kernels call `grid_dependency_wait` first. The first writes a feature for each of `rows` before
        // the second reads them. That writes only the two lists, at positions below their lengths.
        unsafe {
            let features = Scratch::new(stream, rows.len() * size_of::<Feature>())?;
            let device = DeviceBatch::with_features(stream, batch, features.data())?;
            let params = BoundsCheckParams {
                batch: device.params,
                report: BoundsReport::new(stream, NAME, mode, warning),
                rows: rows.as_ptr().cast(),
                features: features.data(),
                repair: (mode != BoundsCheck::Fatal).into(),
            };
            stream.launch_pdl(BoundsCheckKernel.inspect_offsets(), device.offset_blocks(stream), 0, &params)?;
            let blocks = device.lookup_blocks(stream, CHECKED_PER_THREAD);
            stream.launch_pdl(BoundsCheckKernel.check_indices(), blocks, 0, &params)
        }
    })
}

impl DeviceBatch {
    /// Looks at the offsets, so that the next kernel on the stream can call `take_flags` and `repair_offsets`.
    pub fn inspect(&self, stream: &Stream<'_>) -> Result<()> {
        let report = BoundsReport::new(stream, NAME, BoundsCheck::Ignore, None);
        let params = BoundsCheckParams { batch: self.params, report, rows: null(), features: null_mut(), repair: 0 };
        // SAFETY: without `rows` the kernel reads the offsets and writes only the flag buffer.
        unsafe { stream.launch(BoundsCheckKernel.inspect_offsets(), self.offset_blocks(stream), &params) }
    }
}
