//! Collectives on NCCL.

mod add_bias;
mod collectives;
mod id;
mod library;
mod transfers;

pub use id::UniqueId;

use crate::peers::check_device;
use add_bias::AddBiasKernel;
use fbgemm_core::internal::{Operator, validate};
use fbgemm_core::{Context, Device, Error, Result};
use fbgemm_gpu::Stream;
use library::Nccl;
use std::fmt;

/// One rank of an NCCL communicator. NCCL is loaded when it is first needed: the one that `FBGEMM_RS_NCCL` names, or
/// one on the system's path, in a CUDA toolkit or among Python's packages.
///
/// NCCL has no timeout: a rank that is missing makes the others wait, in [`Communicator::join`] or on their streams.
/// [`Communicator::abort`] ends the second kind of wait.
///
/// ```no_run
/// use fbgemm_core::{Context, DType, Result};
/// use fbgemm_genai_comm::{Communicator, UniqueId};
/// use std::time::Duration;
///
/// fn list_ranks(context: &Context, rank: usize, ranks: usize) -> Result<Vec<i64>> {
///     let id = UniqueId::through_file("job-17.id", rank, Duration::from_secs(60))?;
///     let mut communicator = Communicator::join(context, &id, rank, ranks)?;
///     let mut all = context.zeros(DType::I64, &[ranks])?;
///     communicator.all_gather(context, &context.copy(&[rank as i64])?, &mut all)?;
///     context.to_vec(&all)
/// }
/// ```
pub struct Communicator {
    nccl: &'static Nccl,
    /// An `ncclComm_t`, which `&mut self` keeps to one thread at a time.
    comm: usize,
    rank: usize,
    ranks: usize,
    device: Device,
    /// Whether a graph uses it. Destroying it would then wait until the graph is gone.
    is_captured: bool,
}

impl Communicator {
    /// Waits until all `ranks` have joined, each with a GPU of its own.
    ///
    /// # Errors
    /// If the context is not on an NVIDIA GPU, `rank` is not below `ranks`, or NCCL is missing or fails.
    #[doc(alias = "nccl_init", alias = "nccl_comm_init_rank")]
    pub fn join(context: &Context, id: &UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        validate::named("Communicator::join", || {
            let nccl_ranks = i32::try_from(ranks).ok().filter(|&count| count > 0);
            let nccl_ranks = nccl_ranks.ok_or_else(|| Error::invalid("ranks", "from 1 to 2^31 - 1", ranks))?;
            let nccl_rank = check_rank("rank", rank, ranks)?;
            let device = context.device();
            if !matches!(device, Device::Cuda(_)) {
                return Err(Error::invalid("context", "on an NVIDIA GPU", format_args!("on {device}")));
            }
            // NCCL takes the GPU that is current, which it is while the stream lives.
            let nccl = Nccl::get()?;
            let stream = Stream::open(context)?;
            let mut comm = 0;
            stream.load(AddBiasKernel.variant())?;
            // SAFETY: the pointer is to a local.
            nccl.check(unsafe { (nccl.init_rank)(&mut comm, nccl_ranks, id.0, nccl_rank) })?;
            Ok(Self { nccl, comm, rank, ranks, device, is_captured: false })
        })
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[doc(alias = "world_size")]
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Ends this rank's queued work wherever it has got to. Dropping the communicator would wait for it.
    ///
    /// # Errors
    /// If NCCL fails.
    pub fn abort(self) -> Result<()> {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: this is the communicator's last use.
        validate::named("abort", || this.nccl.check(unsafe { (this.nccl.abort)(this.comm) }))
    }

    /// Runs an operator's body with this rank's GPU current.
    fn run(
        &mut self,
        context: &Context,
        name: &'static str,
        body: impl FnOnce(&Self, &Stream<'_>) -> Result<()>,
    ) -> Result<()> {
        Operator::run(context, name, |_| {
            check_device(context, self.device)?;
            Stream::run(context, |stream| {
                self.is_captured |= stream.is_capturing();
                body(self, stream)
            })
        })
    }
}

/// `rank` as NCCL takes it.
fn check_rank(name: &str, rank: usize, ranks: usize) -> Result<i32> {
    if rank < ranks { Ok(rank as i32) } else { Err(Error::invalid(name, format_args!("below {ranks}"), rank)) }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.is_captured {
            // SAFETY: this is the communicator's last use, and NCCL waits for its queued work.
            unsafe { (self.nccl.destroy)(self.comm) };
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {} on {})", self.rank, self.ranks, self.device)
    }
}
