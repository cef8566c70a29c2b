//! The launchers of `schedule.cu`.

use super::{Decay, Due};
use crate::kernels::SCHEDULE;
use crate::progress::Hyper;
use crate::rules::Settings;
use fbgemm_core::{Context, Result, Tensor};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::TableLayout;
use fbgemm_tbe_common::internal::batch::{BatchParams, DeviceBatch};

const THREADS: u32 = DeviceBatch::THREADS;

#[repr(C)]
struct Periodic {
    due: Due,
    tables: *const TableLayout,
    table_count: u32,
}

#[repr(C)]
struct DecayParams {
    batch: BatchParams,
    settings: Settings,
    prev_iter: *const u8,
    learning_rate: *const u8,
    hyper: *const Hyper,
    step: *const u8,
    ahead: u64,
    result: *mut f32,
}

pub(super) fn advance(context: &Context, plan: &Plan, due: &Due) -> Result<()> {
    Stream::run(context, |stream| {
        let tables = plan.device_layouts(stream)?;
        let params = Periodic { due: *due, tables, table_count: plan.tables().len() as u32 };
        // SAFETY: the kernels stay inside the plan's tables and the slots that the intervals stand for.
        unsafe {
            let one_block = Grid { blocks: 1, threads: THREADS };
            if due.ahead == 0 || due.refresh_interval != 0 {
                stream.launch_untyped(SCHEDULE.general(), "advance_step", one_block, &params)?;
            }
            if due.refresh_interval != 0 || due.average_interval != 0 {
                let grid =
                    Grid::covering(plan.elements(), 4 * THREADS as usize, THREADS).at_most(8 * stream.info().num_sms);
                stream.launch_untyped(SCHEDULE.general(), "do_due_work", grid, &params)?;
            }
            if due.ahead != 0 && due.average_interval != 0 {
                stream.launch_untyped(SCHEDULE.general(), "mark_averaged", one_block, &params)?;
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
            prev_iter: decay.prev_iter.as_ptr(),
            learning_rate: decay.learning_rate.as_ptr(),
            hyper: decay.hyper,
            step: decay.step.as_ptr(),
            ahead: decay.ahead,
            result: result.data(),
        };
        device.inspect(stream)?;
        // SAFETY: the kernel clamps every offset and index, and the result has an element per lookup.
        unsafe { stream.launch_untyped(SCHEDULE.general(), "decay_weights", device.lookups_grid(stream, 4), &params) }
    })
}
