//! NCCL's own collectives.

use super::add_bias::add_bias;
use super::library::{BYTES, DATA_TYPES, SUM};
use super::{Communicator, check_rank};
use crate::arguments::{AllReduce, check_same_device_and_dtype};
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Result, View, ViewMut};
use std::ffi::c_int;

/// The `ncclDataType_t` of `target`, if NCCL reduces that type.
fn data_type(target: &View<'_>) -> Result<c_int> {
    validate::dtype("target", target, &DATA_TYPES.map(|(dtype, _)| dtype))?;
    Ok(DATA_TYPES.iter().find(|(dtype, _)| *dtype == target.dtype()).map_or(BYTES, |&(_, data_type)| data_type))
}

pub(super) fn bytes(view: &View<'_>) -> usize {
    view.len() * view.dtype().size()
}

impl Communicator {
    /// Sums floats of 16 bits or more, or integers of 8, 32 or 64, in an order of NCCL's choice. A bias is added
    /// to the rounded sum.
    ///
    /// # Errors
    /// If the tensors do not fit each other or this rank's GPU, or NCCL fails.
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// use fbgemm_genai_comm::AllReduce;
    ///
    /// # two::on_nccl(|context, communicator| {
    /// // On each of two ranks:
    /// let mut values = context.copy(&[[1, 2], [10, 20]][communicator.rank()])?;
    /// communicator.all_reduce(context, AllReduce::in_place(&mut values))?;
    /// assert_eq!(context.to_vec::<i32>(&values)?, [11, 22]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "nccl_allreduce")]
    pub fn all_reduce(&mut self, context: &Context, sum: AllReduce<'_>) -> Result<()> {
        self.run(context, "all_reduce", |Self { nccl, comm, .. }, stream| {
            let mut sum = sum.checked(context, &DATA_TYPES.map(|(dtype, _)| dtype))?;
            let sums = sum.target.as_mut_ptr();
            let target = sum.target.view();
            let len = target.len();
            let data_type = data_type(&target)?;
            let bias = sum.bias();
            // SAFETY: source and target have `len` elements of this type, which is a float if there is a bias.
            unsafe {
                nccl.check((nccl.all_reduce)(sum.source(), sums, len, data_type, SUM, *comm, stream.handle().0))?;
                if bias.len > 0 {
                    add_bias(stream, &mut sum.target, bias)?;
                }
            }
            Ok(())
        })
    }

    /// Cuts the sum of the ranks' sources into equal shards, and gives rank `r` shard `r`.
    ///
    /// # Errors
    /// As for [`Communicator::all_reduce`].
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// # two::on_nccl(|context, communicator| {
    /// // On each of two ranks:
    /// let own = context.copy(&[[1, 2], [10, 20]][communicator.rank()])?;
    /// let mut shard = context.copy(&[0])?;
    /// communicator.reduce_scatter(context, &own, &mut shard)?;
    /// assert_eq!(context.to_vec::<i32>(&shard)?, [[11], [22]][communicator.rank()]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "nccl_reducescatter")]
    pub fn reduce_scatter<'a>(
        &mut self,
        context: &Context,
        source: impl Into<View<'a>>,
        target: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let source = source.into();
        let mut target = target.into();
        self.run(context, "reduce_scatter", |Self { nccl, comm, ranks, .. }, stream| {
            let len = target.view().len();
            let data_type = data_type(&target.view())?;
            check_same_device_and_dtype(context, &source, &target.view())?;
            validate::len("source", &source, len.saturating_mul(*ranks))?;
            let source = Dense::new(context, source)?;
            let from = source.view().as_ptr();
            let to = target.as_mut_ptr();
            // SAFETY: the source has `len` elements for each rank, and the target has `len`.
            nccl.check(unsafe { (nccl.reduce_scatter)(from, to, len, data_type, SUM, *comm, stream.handle().0) })
        })
    }

    /// Fills `target` with the ranks' sources in order. They may have any type.
    ///
    /// # Errors
    /// As for [`Communicator::all_reduce`].
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// # two::on_nccl(|context, communicator| {
    /// // On each of two ranks:
    /// let own = context.copy(&[[1, 2], [10, 20]][communicator.rank()])?;
    /// let mut all = context.copy(&[0; 4])?;
    /// communicator.all_gather(context, &own, &mut all)?;
    /// assert_eq!(context.to_vec::<i32>(&all)?, [1, 2, 10, 20]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "nccl_allgather")]
    pub fn all_gather<'a>(
        &mut self,
        context: &Context,
        source: impl Into<View<'a>>,
        target: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let source = source.into();
        let mut target = target.into();
        self.run(context, "all_gather", |Self { nccl, comm, ranks, .. }, stream| {
            check_same_device_and_dtype(context, &source, &target.view())?;
            validate::len("target", &target.view(), source.len().saturating_mul(*ranks))?;
            let bytes = bytes(&source);
            let source = Dense::new(context, source)?;
            let from = source.view().as_ptr();
            let to = target.as_mut_ptr();
            // SAFETY: the source has `bytes`, and the target has as many for each rank.
            nccl.check(unsafe { (nccl.all_gather)(from, to, bytes, BYTES, *comm, stream.handle().0) })
        })
    }

    /// Copies the source of the rank `root` to every rank's target. The other ranks' sources are not looked at.
    ///
    /// # Errors
    /// As for [`Communicator::all_reduce`], or if there is no such rank.
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// # two::on_nccl(|context, communicator| {
    /// // On each of two ranks:
    /// let own = context.copy(&[[1, 2], [10, 20]][communicator.rank()])?;
    /// let mut copy = context.copy(&[0; 2])?;
    /// communicator.broadcast(context, &own, 1, &mut copy)?;
    /// assert_eq!(context.to_vec::<i32>(&copy)?, [10, 20]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "nccl_broadcast")]
    pub fn broadcast<'a>(
        &mut self,
        context: &Context,
        source: impl Into<View<'a>>,
        root: usize,
        target: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let source = source.into();
        let mut target = target.into();
        self.run(context, "broadcast", |Self { nccl, comm, rank, ranks, .. }, stream| {
            let is_root = root == *rank;
            let root = check_rank("root", root, *ranks)?;
            let to = target.as_mut_ptr();
            let source = if is_root { source } else { target.view() };
            check_same_device_and_dtype(context, &source, &target.view())?;
            validate::len("source", &source, target.view().len())?;
            let bytes = bytes(&source);
            let source = Dense::new(context, source)?;
            // SAFETY: both have `bytes`.
            nccl.check(unsafe {
                (nccl.broadcast)(source.view().as_ptr(), to, bytes, BYTES, root, *comm, stream.handle().0)
            })
        })
    }
}
