//! The launchers of `schedule.cu`.

use super::{Decay, PeriodicWork};
use crate::optimizers::Settings;
use crate::progress::Hyper;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{Context, Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::TableLayout;
use fbgemm_tbe_common::internal::batch::{BatchParams, DeviceBatch};

header!("averages.cuh");

const THREADS: u32 = DeviceBatch::THREADS;
const LOOKUPS_PER_THREAD: usize = 4;

#[derive(Kernel)]
#[kernel(file = "schedule.cu", constants(THREADS, LOOKUPS_PER_THREAD))]
#[entry(advance_step(PeriodicParams), threads = THREADS)]
#[entry(do_due_work(PeriodicParams), threads = THREADS)]
#[entry(mark_averaged(PeriodicParams), threads = THREADS)]
#[entry(find_if_due(DueParams), threads = THREADS)]
#[entry(decay_weights(DecayParams), threads = THREADS)]
struct ScheduleKernel;

#[repr(C)]
#[derive(DeviceType)]
struct PeriodicParams {
    work: PeriodicWork,
    tables: *const TableLayout,
    table_count: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct DueParams {
    work: PeriodicWork,
    result: *mut u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct DecayParams {
    batch: BatchParams,
    settings: Settings,
    prev_iter: *const f32,
    learning_rate: *const f32,
    /// May be null.
    hyper: *const Hyper,
    step: *const u64,
    ahead: u64,
    /// Starts as zeros.
    result: *mut f32,
}

pub(super) fn find_if_due(context: &Context, work: &PeriodicWork, result: &mut Tensor) -> Result<()> {
    let params = DueParams { work: *work, result: result.data() };
    // SAFETY: the kernel reads the step and the counter, which have been checked, and writes one word.
    Stream::run(context, |stream| unsafe { stream.launch(ScheduleKernel.find_if_due(), 1, &params) })
}

pub(super) fn advance(context: &Context, plan: &Plan, work: &PeriodicWork) -> Result<()> {
    Stream::run(context, |stream| {
        let tables = plan.device_layouts(stream)?;
        let params = PeriodicParams { work: *work, tables, table_count: plan.tables().len() as u32 };
        // SAFETY: the kernels stay inside the plan's tables and the slots that the intervals stand for.
        unsafe {
            if work.ahead == 0 || work.refresh_interval != 0 {
                stream.launch(ScheduleKernel.advance_step(), 1, &params)?;
            }
            if work.refresh_interval != 0 || work.average_interval != 0 {
                let blocks = grid_stride_blocks(plan.elements(), 4 * THREADS as usize).min(8 * stream.info().num_sms);
                stream.launch(ScheduleKernel.do_due_work(), blocks, &params)?;
            }
            if work.ahead != 0 && work.average_interval != 0 {
                stream.launch(ScheduleKernel.mark_averaged(), 1, &params)?;
            }
            Ok(())
        }
    })
}

pub(super) fn decay(context: &Context, decay: &Decay<'_>, result: &mut Tensor) -> Result<()> {
    Stream::run(context, |stream| {
        let device = DeviceBatch::new(stream, decay.batch)?;
        let params = DecayParams {
            batch: device.params,
            settings: decay.settings,
            prev_iter: decay.prev_iter.as_ptr().cast(),
            learning_rate: decay.learning_rate.as_ptr().cast(),
            hyper: decay.hyper,
            step: decay.step.as_ptr().cast(),
            ahead: decay.ahead,
            result: result.data(),
        };
        device.inspect(stream)?;
        let blocks = device.lookup_blocks(stream, LOOKUPS_PER_THREAD);
        // SAFETY: the kernel clamps every offset and index, and the result has an element per lookup.
        unsafe { stream.launch(ScheduleKernel.decay_weights(), blocks, &params) }
    })
}
