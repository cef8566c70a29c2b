//! The calls that are made of transfers from one rank to another. Their tensors may have any type.

use super::collectives::bytes;
use super::library::BYTES;
use super::{Communicator, rank_among};
use crate::sum::alike;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, View, ViewMut};
use fbgemm_gpu::Stream;

impl Communicator {
    /// Cuts `source` into equal parts, and sends each to the rank of its number. `target` gets the parts for this
    /// rank, in the order of their senders.
    ///
    /// # Errors
    /// If the tensors do not fit each other or this rank's GPU, the ranks do not divide them, or NCCL fails.
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// # two::on_nccl(|context, communicator| {
    /// // On each of two ranks:
    /// let (own, mut parts) = (context.copy(&[[1, 2], [10, 20]][communicator.rank()])?, context.copy(&[0; 2])?);
    /// communicator.all_to_all(context, &own, &mut parts)?;
    /// assert_eq!(context.to_vec::<i32>(&parts)?, [[1, 10], [2, 20]][communicator.rank()]);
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
            let part = source.len() / this.ranks;
            let ranks = this.ranks;
            alike(context, &source, &target.view())?;
            validate::len("target", &target.view(), len)?;
            if part * ranks != len {
                let found = format_args!("of shape {:?}", source.shape());
                return Err(Error::invalid("source", format_args!("divisible among {ranks} ranks"), found));
            }
            let step = bytes(&source) / ranks;
            let source = Dense::new(context, source)?;
            let parts = |data: *mut u8| -> Vec<_> {
                (0..ranks)
                    .map(|rank| Transfer { rank: rank as i32, data: data.wrapping_add(rank * step), bytes: step })
                    .collect()
            };
            // SAFETY: the parts tile the two tensors.
            unsafe { this.transfer(stream, &parts(source.view().as_ptr().cast_mut()), &parts(target.as_mut_ptr())) }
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
    /// let (rank, other) = (communicator.rank(), 1 - communicator.rank());
    /// let (own, mut received) = (context.copy(&[[1, 2], [10, 20]][rank])?, context.copy(&[0; 2])?);
    /// communicator.exchange(context, &[(other, own.view())], &mut [(other, received.view_mut())])?;
    /// assert_eq!(context.to_vec::<i32>(&received)?, [[10, 20], [1, 2]][rank]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "nccl_alltoall", alias = "nccl_one2many", alias = "nccl_many2one")]
    pub fn exchange(
        &mut self,
        context: &Context,
        sources: &[(usize, View<'_>)],
        targets: &mut [(usize, ViewMut<'_>)],
    ) -> Result<()> {
        self.run(context, "exchange", |this, stream| {
            let describe = |name, rank, view: View<'_>| {
                validate::device(name, &view, context)?;
                let rank = rank_among("rank", rank, this.ranks)?;
                Ok(Transfer { rank, data: view.as_ptr().cast_mut(), bytes: bytes(&view) })
            };
            let dense = |(rank, view)| {
                validate::device("sources", &view, context).and_then(|()| Ok((rank, Dense::new(context, view)?)))
            };
            let sources = sources.iter().copied().map(dense).collect::<Result<Vec<_>>>()?;
            let sent = sources.iter().map(|(rank, source)| describe("sources", *rank, source.view()));
            let received = targets.iter().map(|(rank, target)| describe("targets", *rank, target.view()));
            let sent = sent.collect::<Result<Vec<_>>>()?;
            let received = received.collect::<Result<Vec<_>>>()?;
            let own = |list: &[Transfer]| -> Vec<_> {
                list.iter()
                    .filter(|transfer| transfer.rank as usize == this.rank)
                    .map(|transfer| transfer.bytes)
                    .collect()
            };
            if own(&sent) != own(&received) {
                let expected = format_args!("of the {:?} bytes that this rank sends itself", own(&sent));
                return Err(Error::invalid("targets", expected, format_args!("of {:?}", own(&received))));
            }
            // SAFETY: each range is a contiguous tensor, and the targets are borrowed for writing.
            unsafe { this.transfer(stream, &sent, &received) }
        })
    }

    /// # Safety
    /// The ranges must be memory on this rank's GPU, and nothing else may use those that are received.
    unsafe fn transfer(&self, stream: &Stream<'_>, sent: &[Transfer], received: &[Transfer]) -> Result<()> {
        let nccl = self.nccl;
        let raw = self.raw;
        let stream = stream.handle().0;
        // SAFETY: the caller's promise. The group is ended whatever happens in it.
        unsafe {
            nccl.check((nccl.group_start)())?;
            let sends = sent.iter().map(|t| (nccl.send)(t.data, t.bytes, BYTES, t.rank, raw, stream));
            let receipts = received.iter().map(|t| (nccl.receive)(t.data, t.bytes, BYTES, t.rank, raw, stream));
            let queued = sends.chain(receipts).try_for_each(|status| nccl.check(status));
            queued.and(nccl.check((nccl.group_end)()))
        }
    }
}

struct Transfer {
    rank: i32,
    data: *mut u8,
    bytes: usize,
}
