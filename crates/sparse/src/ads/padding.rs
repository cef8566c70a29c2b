//! Joins the tensors of a list of values. With a tensor for each request, each may have padding after its bags' values.
//!
//! If any request has more values than its tensor, the list is cut elsewhere, and so is taken whole.

use super::{Plan, VALUES};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, rows_of, with_rows};

/// The values that `from`, the offsets of the given bags, refer to.
pub(super) fn join<'a>(
    op: &Operator<'_>,
    parts: &[View<'a>],
    requests: &Ints<'_>,
    from: &Ints<'_>,
    plan: &Plan,
) -> Result<Dense<'a>> {
    let first = match parts {
        [] => return Err(Error::bad_argument(VALUES, format_args!("`{VALUES}` must hold at least one tensor"))),
        [only] => return validate::device(VALUES, only, op).and_then(|()| Dense::new(op, *only)),
        [first, ..] => first,
    };
    for part in parts {
        let (rows, _) = rows_of(op, VALUES, part)?;
        validate::dtype(VALUES, part, &[first.dtype()])?;
        validate::shape(VALUES, part, &with_rows(first.shape(), rows))?;
    }
    let is_by_request = parts.len() + 1 == requests.len();
    let joined = if is_by_request { on_device!(run(op, parts, requests, from, plan)) } else { concatenate(op, parts) };
    joined.map(Dense::Copied)
}

/// There must be a part, and all must be alike but for their rows.
fn concatenate(op: &Operator<'_>, parts: &[View<'_>]) -> Result<Tensor> {
    let rows = parts.iter().map(|part| part.shape()[0]).fold(0, usize::saturating_add);
    // SAFETY: the parts are copied over all the rows.
    let mut all = unsafe { op.uninit(parts[0].dtype(), &with_rows(parts[0].shape(), rows))? };
    let mut start = 0;
    for part in parts {
        op.copy_into(*part, all.view_mut().slice(start, part.shape()[0])?)?;
        start += part.shape()[0];
    }
    Ok(all)
}

mod cpu {
    use super::{Ints, Operator, Plan, Result, View, concatenate};
    use fbgemm_core::Tensor;

    pub(super) fn run(
        op: &Operator<'_>,
        parts: &[View<'_>],
        requests: &Ints<'_>,
        from: &Ints<'_>,
        plan: &Plan,
    ) -> Result<Tensor> {
        let requests = requests.host()?;
        let from = from.host()?;
        let mut start = 0;
        let cut = parts.iter().enumerate().map(|(request, part)| {
            let bags_per_feature = if plan.broadcast == 1 { request + 1 } else { requests.get(request + 1) as usize };
            let bag = bags_per_feature.checked_mul(plan.features).filter(|&bag| bag <= plan.given)?;
            let end = usize::try_from(from.get(bag)).ok()?;
            let rows = end.checked_sub(start)?;
            start = end;
            part.narrow(0, 0, rows).ok()
        });
        concatenate(op, cut.collect::<Option<Vec<_>>>().as_deref().unwrap_or(parts))
    }
}

#[cfg(feature = "gpu")]
pub(super) mod gpu {
    use super::{Ints, Operator, Plan, Result, VALUES, View, concatenate};
    use crate::ads::gpu::AdsKernel;
    use fbgemm_codegen::DeviceType;
    use fbgemm_core::{DType, Tensor};
    use fbgemm_gpu::Stream;
    use fbgemm_segments::{DeviceInts, Segments, Size, Starts};

    #[repr(C)]
    #[derive(DeviceType)]
    pub(in crate::ads) struct PaddingParams {
        requests: DeviceInts,
        from: DeviceInts,
        plan: Plan,
        /// The closed offsets of the requests' tensors, and of what is kept of them.
        padded: *const u64,
        kept: *mut u64,
    }

    /// Only the GPU knows the offsets, so it closes the gaps after the tensors are joined.
    pub(super) fn run(
        op: &Operator<'_>,
        parts: &[View<'_>],
        requests: &Ints<'_>,
        from: &Ints<'_>,
        plan: &Plan,
    ) -> Result<Tensor> {
        let all = concatenate(op, parts)?;
        let mut starts = vec![0];
        for (at, part) in parts.iter().enumerate() {
            starts.push(starts[at] + part.shape()[0]);
        }
        // SAFETY: the kernel writes every offset.
        let kept = unsafe { op.uninit(DType::I64, &[starts.len()])? };
        let padded = Stream::run(op, |stream| {
            let padded = stream.upload_as(&starts, DType::I64, &[starts.len()])?;
            let params = PaddingParams {
                requests: requests.device(),
                from: from.device(),
                plan: *plan,
                padded: padded.data(),
                kept: kept.data(),
            };
            // SAFETY: both lists are as long as the requests' offsets, and the kernel checks each bag that it reads.
            unsafe { stream.launch(AdsKernel.find_padding(), 1, &params)? };
            Ints::owned(op, VALUES, padded)
        })?;
        let rows = Size { name: VALUES, value: starts[parts.len()] };
        Segments::new(&Ints::owned(op, VALUES, kept)?, rows, Starts::At(&padded)).padded().copy(op, VALUES, all.view())
    }
}
