//! Without broadcasting, the bags of one request and feature stay together, so they move as one segment: a run.

use super::Plan;
use fbgemm_core::internal::on_device;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::{Ints, Operator};

/// The lists of a reordering whose lengths fit its plan.
pub(super) struct Lists<'a> {
    pub requests: &'a Ints<'a>,
    pub from: &'a Ints<'a>,
    pub to: &'a Ints<'a>,
}

/// For the runs in the order of the result, as `i64`: where each starts in the input, and then their closed offsets.
pub(super) fn locate(op: &Operator<'_>, lists: &Lists<'_>, plan: &Plan, runs: usize) -> Result<Tensor> {
    let mut located = if runs == 0 {
        op.zeros(DType::I64, &[1])?
    } else {
        // SAFETY: both back ends write every element, or fail.
        unsafe { op.uninit(DType::I64, &[runs.saturating_mul(2).saturating_add(1)])? }
    };
    on_device!(run(op, lists, plan, runs, &mut located))?;
    Ok(located)
}

mod cpu {
    use super::{Lists, Operator, Plan, Result, Tensor};
    use fbgemm_segments::{Ints, check};

    const ANY: usize = i64::MAX as usize;

    pub(super) fn run(
        op: &Operator<'_>,
        lists: &Lists<'_>,
        plan: &Plan,
        runs: usize,
        located: &mut Tensor,
    ) -> Result<()> {
        check::partition(op, lists.requests, plan.ads)?;
        let requests = lists.requests.host()?;
        let request_count = requests.len() - 1;
        let offset =
            |list: &Ints<'_>, at: usize, low, high| check::within(list.name(), at, list.host()?.get(at), low, high);
        for run in 0..runs {
            let feature = run / request_count;
            let request = run % request_count;
            let first_ad = requests.get(request) as usize;
            let end_ad = requests.get(request + 1) as usize;
            let bag = plan.features * first_ad + feature * (end_ad - first_ad);
            let new_bags = feature * plan.padded_ads;
            let new_end = if request + 1 == request_count { plan.padded_ads } else { end_ad };

            let low = offset(lists.to, new_bags + first_ad, 0, if run == 0 { 0 } else { ANY })?;
            let high = offset(lists.to, new_bags + new_end, low, ANY)?;
            let start = offset(lists.from, bag, 0, ANY)?;
            offset(lists.from, bag + (end_ad - first_ad), (start + (high - low)).min(ANY), ANY)?;
            // SAFETY: the list has a start for each run, and one more offset.
            unsafe {
                let located = located.data::<usize>();
                located.add(run).write(start);
                located.add(runs + run).write(low);
                located.add(runs + run + 1).write(high);
            }
        }
        Ok(())
    }
}

#[cfg(feature = "gpu")]
pub(super) mod gpu {
    use super::{Lists, Operator, Plan, Result, Tensor};
    use crate::ads::gpu::AdsKernel;
    use crate::launch::{THREADS, launch};
    use fbgemm_codegen::DeviceType;
    use fbgemm_segments::DeviceInts;
    use fbgemm_segments::check::gpu::Checks;

    #[repr(C)]
    #[derive(DeviceType)]
    pub(in crate::ads) struct RunsParams {
        checks: Checks,
        requests: DeviceInts,
        from: DeviceInts,
        to: DeviceInts,
        plan: Plan,
        located: *mut i64,
        runs: usize,
    }

    pub(super) fn run(
        op: &Operator<'_>,
        lists: &Lists<'_>,
        plan: &Plan,
        runs: usize,
        located: &mut Tensor,
    ) -> Result<()> {
        let params = |checks| RunsParams {
            checks,
            requests: lists.requests.device(),
            from: lists.from.device(),
            to: lists.to.device(),
            plan: *plan,
            located: located.data(),
            runs,
        };
        // SAFETY: the offsets have the plan's bags, the kernel clamps the requests to its ads, and the result has a start
        // for each run and one more offset.
        unsafe { launch(op, AdsKernel.locate_runs(), runs.div_ceil(THREADS), params) }
    }
}
