//! Our own all-reduce and reduce-scatter, over memory that the ranks of a host map from each other.

mod buffer;
mod launch;

pub use buffer::{BufferHandle, PeerBuffer};

use crate::arguments::{AllReduce, Bias, check_same_device_and_dtype};
use fbgemm_core::internal::Operator;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Device, Error, Result, View, ViewMut};
use fbgemm_gpu::{Event, SharedMemory};
use launch::{Pattern, Reduction};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// One rank of a group whose GPUs write each other's memory. It sums F32, F16 or BF16 in F32 and in the order of the
/// ranks, so every rank gets the same bits, from either kind of all-reduce.
///
/// If a rank does not arrive within the time limit, or makes a different call from the rest, the group has failed for
/// good. From then on its kernels write NaN without waiting. The error comes as that of bad data on a GPU does: at once
/// in strict mode, else from a later call or [`Context::check`].
///
/// ```no_run
/// use fbgemm_core::{Context, Result};
/// use fbgemm_genai_comm::{AllReduce, BufferHandle, PeerBuffer, PeerGroup};
///
/// /// `all_gather` gives every rank's bytes in order, through files, MPI or whatever started the ranks.
/// fn sum_of_ranks(context: &Context, rank: usize, all_gather: fn(&[u8]) -> Vec<Vec<u8>>) -> Result<Vec<f32>> {
///     let buffer = PeerBuffer::new(context, 32 << 20)?;
///     let handles = all_gather(buffer.handle().as_bytes());
///     let handles: Result<Vec<_>> = handles.iter().map(|bytes| BufferHandle::from_bytes(bytes)).collect();
///     let mut group = PeerGroup::join(context, buffer, rank, &handles?)?;
///
///     let mut values = context.copy(&[rank as f32; 4096])?;
///     group.one_shot_all_reduce(context, AllReduce::in_place(&mut values))?;
///     context.check()?;
///     context.to_vec(&values)
/// }
/// ```
pub struct PeerGroup {
    /// By rank. None is smaller than this rank's own.
    buffers: Vec<Arc<SharedMemory>>,
    rank: usize,
    device: Device,
    time_limit: Duration,
    /// A call on another stream must wait for this.
    previous_call: Option<Event>,
    /// Whether a graph has the buffers' addresses.
    is_captured: bool,
}

impl PeerGroup {
    /// `handles` are those of all ranks' buffers in order, from 1 to 8 of them. Ranks may be processes or threads.
    /// This waits for nobody.
    ///
    /// # Errors
    /// If `handles[rank]` is not that of `buffer`, or another's buffer is smaller or cannot be reached from this GPU.
    #[doc(alias = "car_init")]
    pub fn join(context: &Context, buffer: PeerBuffer, rank: usize, handles: &[BufferHandle]) -> Result<Self> {
        validate::named("PeerGroup::join", || buffer.join(context, rank, handles))
    }

    /// How long a kernel waits for another rank. The default is a minute, and more than a day counts as a day.
    #[doc(alias = "timeout")]
    #[must_use]
    pub fn with_time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit.min(Duration::from_secs(24 * 3600));
        self
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[doc(alias = "world_size")]
    pub fn ranks(&self) -> usize {
        self.buffers.len()
    }

    /// Every rank sends every other its whole source. That takes one barrier, which suits small tensors.
    ///
    /// # Errors
    /// If the tensors do not fit each other or this rank's GPU, or the group has failed.
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// use fbgemm_genai_comm::AllReduce;
    ///
    /// # two::as_peers(|context, group| {
    /// // On each of two ranks:
    /// let mut values = context.copy(&[[1f32, 2.0], [10.0, 20.0]][group.rank()])?;
    /// group.one_shot_all_reduce(context, AllReduce::in_place(&mut values))?;
    /// assert_eq!(context.to_vec::<f32>(&values)?, [11.0, 22.0]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "one_shot_car_allreduce")]
    pub fn one_shot_all_reduce(&mut self, context: &Context, sum: AllReduce<'_>) -> Result<()> {
        self.all_reduce(context, "one_shot_all_reduce", Pattern::OneShot, sum)
    }

    /// A reduce-scatter and then an all-gather. That takes two barriers and moves `2 / ranks` as much as
    /// one shot, which suits large tensors.
    ///
    /// # Errors
    /// As for [`PeerGroup::one_shot_all_reduce`].
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// use fbgemm_core::DType;
    /// use fbgemm_genai_comm::AllReduce;
    ///
    /// # two::as_peers(|context, group| {
    /// // On each of two ranks:
    /// let own = context.copy(&[[1f32, 2.0], [10.0, 20.0]][group.rank()])?;
    /// let bias = context.copy(&[0.5f32; 2])?;
    /// let mut sums = context.zeros(DType::F32, &[2])?;
    /// group.two_shot_all_reduce(context, AllReduce::new(&own, &mut sums).with_bias(&bias))?;
    /// assert_eq!(context.to_vec::<f32>(&sums)?, [11.5, 22.5]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "two_shot_car_allreduce")]
    pub fn two_shot_all_reduce(&mut self, context: &Context, sum: AllReduce<'_>) -> Result<()> {
        self.all_reduce(context, "two_shot_all_reduce", Pattern::TwoShot, sum)
    }

    fn all_reduce(
        &mut self,
        context: &Context,
        name: &'static str,
        pattern: Pattern,
        sum: AllReduce<'_>,
    ) -> Result<()> {
        Operator::run(context, name, |op| {
            check_device(context, self.device)?;
            let mut sum = sum.checked(context, validate::FLOATS)?;
            let source = sum.source();
            let bias = sum.bias();
            let len = sum.target.view().len();
            // SAFETY: `checked` has made the tensors contiguous and of one type.
            unsafe { self.launch(op, Reduction { pattern, source, len, bias, target: sum.target.reborrow() }) }
        })
    }

    /// Cuts the sum of the ranks' sources into equal shards along `axis`, and gives rank `r` shard `r`.
    /// `target` has that many elements, in any shape.
    ///
    /// # Errors
    /// As for [`PeerGroup::one_shot_all_reduce`], or if the ranks do not divide the axis.
    ///
    /// ```
    /// # mod two { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/genai_comm/two_ranks.rs")); }
    /// # two::as_peers(|context, group| {
    /// // On each of two ranks:
    /// let own = context.copy(&[[1f32, 2.0], [10.0, 20.0]][group.rank()])?;
    /// let mut shard = context.copy(&[0f32])?;
    /// group.reduce_scatter(context, &own, 0, &mut shard)?;
    /// assert_eq!(context.to_vec::<f32>(&shard)?, [[11.0], [22.0]][group.rank()]);
    /// # Ok(()) });
    /// ```
    #[doc(alias = "car_reducescatter")]
    pub fn reduce_scatter<'a>(
        &mut self,
        context: &Context,
        source: impl Into<View<'a>>,
        axis: usize,
        target: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let source = source.into();
        let target = target.into();
        let ranks = self.ranks();
        Operator::run(context, "reduce_scatter", |op| {
            check_device(context, self.device)?;
            check_same_device_and_dtype(context, &source, &target.view())?;
            validate::dtype("source", &source, validate::FLOATS)?;
            let shape = source.shape();
            let extent =
                shape.get(axis).ok_or_else(|| Error::invalid("axis", format_args!("below {}", shape.len()), axis))?;
            if extent % ranks != 0 {
                let sentence = format_args!(
                    "`source` has shape {shape:?}, whose axis {axis} cannot be split evenly among {ranks} ranks"
                );
                return Err(Error::bad_argument("source", sentence));
            }
            validate::len("target", &target.view(), source.len() / ranks)?;
            let rows = if source.is_empty() { 1 } else { shape[..axis].iter().product() };
            let pattern = Pattern::ReduceScatter { rows };
            let len = source.len();
            let source = Dense::new(context, source)?;
            let reduction = Reduction { pattern, source: source.view().as_ptr(), len, bias: Bias::NONE, target };
            // SAFETY: the tensors are contiguous and of one type, and the target has a shard's elements.
            unsafe { self.launch(op, reduction) }
        })
    }
}

pub(crate) fn check_device(context: &Context, device: Device) -> Result<()> {
    if context.device() == device {
        return Ok(());
    }
    Err(Error::invalid("context", format_args!("on this rank's {device}"), format_args!("on {}", context.device())))
}

impl Drop for PeerGroup {
    fn drop(&mut self) {
        // Nothing says when the graph is gone.
        if self.is_captured {
            std::mem::forget(std::mem::take(&mut self.buffers));
        }
    }
}

impl fmt::Debug for PeerGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerGroup(rank {} of {} on {})", self.rank, self.ranks(), self.device)
    }
}
