//! The calls that are groups of point-to-point sends and receives. Their tensors may have any type.

use super::collectives::bytes;
use super::library::BYTES;
use super::{Communicator, check_rank};
use crate::arguments::check_same_device_and_dtype;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, View, ViewMut};
use fbgemm_gpu::Stream;

impl Communicator {
    /// Cuts `source` into equal shards, and sends shard `r` to rank `r`. `target` gets the shards for this
    /// rank, in the order of their senders.
    ///
    /// # Errors
    /// If the tensors do not fit each other or this rank's GPU, the ranks do not divide them, or NCCL fails.
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// # two::on_nccl(|context, communicator| {
    /// // On each of two ranks:
    /// let own = context.copy(&[[1, 2], [10, 20]][communicator.rank()])?;
    /// let mut shards = context.copy(&[0; 2])?;
    /// communicator.all_to_all(context, &own, &mut shards)?;
    /// assert_eq!(context.to_vec::<i32>(&shards)?, [[1, 10], [2, 20]][communicator.rank()]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "nccl_alltoall_single")]
    pub fn all_to_all<'a>(
        &mut self,
        context: &Context,
        source: impl Into<View<'a>>,
        target: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let source = source.into();
        let mut target = target.into();
        self.run(context, "all_to_all", |this, stream| {
            let len = source.len();

            let ranks = this.ranks;
            check_same_device_and_dtype(context, &source, &target.view())?;
            validate::len("target", &target.view(), len)?;
            if !len.is_multiple_of(ranks) {
                let sentence = format_args!(
                    "`source` has shape {:?}, which cannot be split evenly among {ranks} ranks",
                    source.shape()
                );
                return Err(Error::bad_argument("source", sentence));
            }
            let shard_bytes = bytes(&source) / ranks;
            let source = Dense::new(context, source)?;
            let shards = |data: *mut u8| -> Vec<_> {
                (0..ranks)
                    .map(|rank| Transfer {
                        rank: rank as i32,
                        data: data.wrapping_add(rank * shard_bytes),
                        bytes: shard_bytes,
                    })
                    .collect()
            };
            // SAFETY: the shards tile the two tensors.
            unsafe { this.transfer(stream, &shards(source.view().as_ptr().cast_mut()), &shards(target.as_mut_ptr())) }
        })
    }

    /// Sends each of `sources` to the rank beside it, and fills each of `targets` from the rank beside it, all at
    /// once. Either list may be empty. Two ranks' transfers pair up in their order, and must have the same sizes.
    ///
    /// # Errors
    /// If a tensor is not on this rank's GPU, a rank does not exist, this rank's transfers to itself do not pair up,
    /// or NCCL fails.
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// # two::on_nccl(|context, communicator| {
    /// // On each of two ranks:
    /// let rank = communicator.rank();
    /// let other = 1 - rank;
    /// let own = context.copy(&[[1, 2], [10, 20]][rank])?;
    /// let mut received = context.copy(&[0; 2])?;
    /// communicator.exchange(context, &[(other, own.view())], &mut [(other, received.view_mut())])?;
    /// assert_eq!(context.to_vec::<i32>(&received)?, [[10, 20], [1, 2]][rank]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "nccl_alltoall", alias = "nccl_one2many", alias = "nccl_many2one")]
    #[doc(alias = "send", alias = "recv")]
    pub fn exchange(
        &mut self,
        context: &Context,
        sources: &[(usize, View<'_>)],
        targets: &mut [(usize, ViewMut<'_>)],
    ) -> Result<()> {
        self.run(context, "exchange", |this, stream| {
            let describe = |rank, view: View<'_>| -> Result<_> {
                let rank = check_rank("rank", rank, this.ranks)?;
                Ok(Transfer { rank, data: view.as_ptr().cast_mut(), bytes: bytes(&view) })
            };
            // It keeps the contiguous copies of strided sources alive until the sends are queued.
            let mut dense_sources = Vec::with_capacity(sources.len());
            let mut sent = Vec::with_capacity(sources.len());
            for &(rank, source) in sources {
                validate::device("sources", &source, context)?;
                let source = Dense::new(context, source)?;
                sent.push(describe(rank, source.view())?);
                dense_sources.push(source);
            }
            let mut received = Vec::with_capacity(targets.len());
            for (rank, target) in targets.iter() {
                validate::device("targets", &target.view(), context)?;
                received.push(describe(*rank, target.view())?);
            }
            let sizes_to_self = |list: &[Transfer]| -> Vec<_> {
                list.iter()
                    .filter(|transfer| transfer.rank as usize == this.rank)
                    .map(|transfer| transfer.bytes)
                    .collect()
            };
            let sent_to_self = sizes_to_self(&sent);
            let received_from_self = sizes_to_self(&received);
            if sent_to_self != received_from_self {
                let sentence = format_args!(
                    "the {sent_to_self:?} bytes that this rank sends itself do not match the {received_from_self:?} \
                     bytes of `targets` that it receives from itself"
                );
                return Err(Error::bad_argument("targets", sentence));
            }
            // SAFETY: each range is a contiguous tensor, and the targets are borrowed for writing.
            unsafe { this.transfer(stream, &sent, &received) }
        })
    }

    /// # Safety
    /// The ranges must be memory on this rank's GPU, and nothing else may use those that are received.
    unsafe fn transfer(&self, stream: &Stream<'_>, sent: &[Transfer], received: &[Transfer]) -> Result<()> {
        let nccl = self.nccl;
        let comm = self.comm;
        let stream = stream.handle().0;
        // SAFETY: the caller's promise. The group is ended whatever happens in it.
        unsafe {
            nccl.check((nccl.group_start)())?;
            let sends = sent.iter().map(|t| (nccl.send)(t.data, t.bytes, BYTES, t.rank, comm, stream));
            let receives = received.iter().map(|t| (nccl.receive)(t.data, t.bytes, BYTES, t.rank, comm, stream));
            let queued = sends.chain(receives).try_for_each(|status| nccl.check(status));
            queued.and(nccl.check((nccl.group_end)()))
        }
    }
}

struct Transfer {
    rank: i32,
    data: *mut u8,
    bytes: usize,
}
