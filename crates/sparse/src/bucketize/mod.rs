//! Splitting the ids of each bag among buckets, as row-wise sharding does.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod route;

use crate::{Bags, OwnedBags};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Device, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, Size, offsets_of, rows_of};

const BORDERS: &str = "block_bucketize_pos";

/// How [`bucketize`] assigns ids to buckets, and what it returns. Each list has an element per feature.
///
/// With `W` buckets, a feature's block size `S`, and `N` blocks (`W` unless [`blocks`](Self::blocks) is set), of which
/// each bucket has `n = N / W`:
///
/// | id | bucket | new id |
/// |---|---|---|
/// | below `S * N` | `id / (S * n)` | `id % (S * n)` |
/// | any other | `id % N / n` | `id / N` |
///
/// A negative id counts as the unsigned number with its bits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "row-wise sharding")]
pub struct Bucketing<'a> {
    /// The number of buckets.
    pub buckets: usize,
    /// The ids in each block. Without it there is one feature, of block size 0.
    pub block_sizes: Option<View<'a>>,
    /// The number of blocks, a multiple of the buckets unless there are `borders`.
    pub blocks: Option<View<'a>>,
    /// The number of bags. Without it, all features have as many.
    pub batch_sizes: Option<View<'a>>,
    /// For buckets of unequal size: the first id of each bucket, in ascending order, and the end of the last. An id
    /// between two borders loses the lower one, and any other goes to bucket `id % W` as `id / W`. With block size 0,
    /// the bucket is that of `id % N * last / N`, and the new id is `id / N`. These lists may also be on the CPU.
    pub borders: Option<&'a [View<'a>]>,
    /// Whether ids keep their values.
    pub keep_ids: bool,
    /// The same as a `Bool` for each feature, which overrides `keep_ids`.
    pub keep_ids_of: Option<View<'a>>,
    /// Whether to return [`Bucketized::positions`].
    pub positions: bool,
    /// Whether to return [`Bucketized::permutation`].
    pub permutation: bool,
    /// Whether to return [`Bucketized::mapping`].
    pub mapping: bool,
}

impl<'a> Bucketing<'a> {
    /// Sends each id to bucket `id % buckets`, as `id / buckets`.
    pub fn cyclic(buckets: usize) -> Self {
        Self {
            buckets,
            block_sizes: None,
            blocks: None,
            batch_sizes: None,
            borders: None,
            keep_ids: false,
            keep_ids_of: None,
            positions: false,
            permutation: false,
            mapping: false,
        }
    }

    /// Gives each bucket one block of each feature's ids.
    pub fn in_blocks(buckets: usize, block_sizes: impl Into<View<'a>>) -> Self {
        Self { block_sizes: Some(block_sizes.into()), ..Self::cyclic(buckets) }
    }
}

/// What [`bucketize`] returns. The lists of numbers have the type of the ids.
#[derive(Debug)]
#[non_exhaustive]
pub struct Bucketized {
    /// The first bucket's part of every bag, then the second's. Ids keep their order within a bag.
    pub bags: OwnedBags,
    /// For each new id, its position in the bag that it came from.
    pub positions: Option<Tensor>,
    /// For each given id, its position among the new ones.
    pub permutation: Option<Tensor>,
    /// For each given id, its bucket.
    pub mapping: Option<Tensor>,
}

/// Splits each bag of `i32` or `i64` ids into one bag for each bucket. This never waits for a GPU.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::{Bags, Bucketing, bucketize};
///
/// // One feature of two bags, and two buckets that have ten ids each.
/// let context = Context::cpu();
/// let split = bucketize(&context, Bags::new(&[3, 1], &[12, 3, 15, 7]), &Bucketing::in_blocks(2, &[10]))?;
/// assert_eq!(context.to_vec::<i32>(&split.bags.lengths)?, [1, 1, 2, 0]);
/// assert_eq!(context.to_vec::<i32>(&split.bags.values)?, [3, 7, 2, 5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If there is no bucket, the lengths are negative or do not add up to the ids, the bags cannot be shared among the
/// features, or a list of `how` has a bad length or value.
#[doc(alias = "block_bucketize_sparse_features")]
#[doc(alias = "bucketize_sparse_features")]
pub fn bucketize(context: &Context, bags: Bags<'_>, how: &Bucketing<'_>) -> Result<Bucketized> {
    let name = if how.block_sizes.is_some() { "block_bucketize_sparse_features" } else { "bucketize_sparse_features" };
    Operator::run(context, name, |op| {
        let lengths = Ints::new(op, "lengths", bags.lengths)?;
        let ids = Ints::new(op, "indices", bags.values)?;
        let features = Features::new(op, how, lengths.len())?;
        bags.check_weights(op, ids.len())?;
        let weights = bags.weights.map(|weights| Dense::new(op, weights)).transpose()?;
        // SAFETY: `partition` writes every element of every output, or fails.
        let like = |view: View<'_>| unsafe { op.uninit(view.dtype(), view.shape()) };
        let flat = ids.view().reshape(&[ids.len()])?;
        let values = like(ids.view())?;
        let new_weights = bags.weights.map(like).transpose()?;
        let positions = how.positions.then(|| like(ids.view())).transpose()?;
        let permutation = how.permutation.then(|| like(flat)).transpose()?;
        let mapping = how.mapping.then(|| like(flat)).transpose()?;
        let data = |tensor: &Option<Tensor>| tensor.as_ref().map_or(std::ptr::null_mut(), Tensor::data);
        let weight_bytes =
            bags.weights.map(|view| rows_of(op, "weights", &view).map(|(_, width)| width * view.dtype().size()));
        let outputs = Outputs {
            ids: values.data(),
            positions: data(&positions),
            permutation: data(&permutation),
            mapping: data(&mapping),
            weights: data(&new_weights),
            input_weights: weights.as_ref().map_or(std::ptr::null(), |weights| weights.view().as_ptr()),
            weight_bytes: weight_bytes.transpose()?.unwrap_or(0),
        };
        let lengths = partition(op, &lengths, &ids, &features, outputs, None)?;
        Ok(Bucketized { bags: OwnedBags { lengths, values, weights: new_weights }, positions, permutation, mapping })
    })
}

/// The [`Bucketized::permutation`] that goes with a [`Bucketized::mapping`], in its type.
///
/// `lengths` are those that [`bucketize`] was given, and `bucketized_lengths` those that it returned.
///
/// # Errors
/// If the three do not belong together.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::bucket_permutation;
///
/// let context = Context::cpu();
/// // One bag, whose three ids went to the buckets 1, 0 and 1.
/// let positions = bucket_permutation(&context, &[3], &[1, 2], &[1, 0, 1])?;
/// assert_eq!(context.to_vec::<i32>(&positions)?, [1, 0, 2]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "populate_bucketized_permute")]
pub fn bucket_permutation<'a>(
    context: &Context,
    lengths: impl Into<View<'a>>,
    bucketized_lengths: impl Into<View<'a>>,
    mapping: impl Into<View<'a>>,
) -> Result<Tensor> {
    Operator::run(context, "populate_bucketized_permute", |op| {
        let lengths = Ints::new(op, "lengths", lengths.into())?;
        let mapping = Ints::new(op, "bucket_mapping", mapping.into())?;
        let expected = Ints::new(op, "bucketized_lengths", bucketized_lengths.into())?;
        let buckets = (expected.len() / lengths.len().max(1)).max(1);
        expected.require_len(buckets * lengths.len())?;
        // SAFETY: `partition` writes every element, or fails.
        let permutation = unsafe { op.uninit(mapping.dtype(), mapping.view().shape())? };
        // SAFETY: the struct has only raw pointers and a number.
        let outputs = Outputs { permutation: permutation.data(), ..unsafe { std::mem::zeroed() } };
        let features = Features::new(op, &Bucketing::cyclic(buckets), lengths.len())?;
        partition(op, &lengths, &mapping, &features, outputs, Some(&expected))?;
        Ok(permutation)
    })
}

/// A [`Bucketing`] whose lists have the right types and lengths.
struct Features<'a> {
    count: usize,
    buckets: usize,
    block_sizes: Option<Ints<'a>>,
    blocks: Option<Ints<'a>>,
    /// The first bag of each feature, and the end of the last.
    first_bags: Option<Ints<'a>>,
    borders: Vec<Ints<'a>>,
    keep_ids: bool,
    keep_ids_of: Option<Dense<'a>>,
}

impl<'a> Features<'a> {
    fn new(op: &Operator<'_>, how: &Bucketing<'a>, bags: usize) -> Result<Self> {
        let count = how.block_sizes.map_or(1, |sizes| sizes.len());
        if !(1..1 << 31).contains(&how.buckets) {
            return Err(Error::invalid("my_size", "at least 1 and below 2^31", how.buckets));
        } else if count >= 1 << 31 {
            return Err(Error::invalid("block_sizes", "fewer than 2^31 elements long", count));
        } else if (how.batch_sizes.is_none() || count == 0) && !bags.is_multiple_of(count) {
            let sentence =
                format_args!("the {bags} bags of `lengths` do not divide among the {count} features of `block_sizes`");
            return Err(Error::bad_argument("lengths", sentence));
        }
        let list = |name, view: Option<View<'a>>| {
            view.map(|view| validate::len(name, &view, count).and_then(|()| Ints::new(op, name, view))).transpose()
        };
        let first_bags = list("batch_size_per_feature", how.batch_sizes)?.map(|sizes| offsets_of(op, &sizes, bags));
        if let Some(borders) = how.borders.filter(|borders| borders.len() != count) {
            let sentence =
                format_args!("`{BORDERS}` must have {count} lists, one per feature, but has {}", borders.len());
            return Err(Error::bad_argument(BORDERS, sentence));
        }
        let borders = how.borders.unwrap_or_default().iter().map(|&view| match view.len() {
            0 | 0x8000_0000.. => {
                let sentence = format_args!(
                    "each list of `{BORDERS}` must have 1 to 2^31 - 1 borders, but one has {}",
                    view.len()
                );
                Err(Error::bad_argument(BORDERS, sentence))
            }
            _ if view.device() == op.device() => Ints::new(op, BORDERS, view),
            _ => Ints::owned(op, BORDERS, op.copy(view)?),
        });
        let keep_ids_of = how.keep_ids_of.map(|view| {
            validate::vector("keep_orig_idx_per_feature", &view, &[DType::Bool], op)?;
            validate::len("keep_orig_idx_per_feature", &view, count)?;
            Dense::new(op, view.reinterpret(DType::U8)?)
        });
        Ok(Self {
            count,
            buckets: how.buckets,
            block_sizes: list("block_sizes", how.block_sizes)?,
            blocks: list("total_num_blocks", how.blocks)?,
            first_bags: first_bags.transpose()?,
            borders: borders.collect::<Result<_>>()?,
            keep_ids: how.keep_ids,
            keep_ids_of: keep_ids_of.transpose()?,
        })
    }
}

/// Where each id's results go, unless null. All but the weights have the type and length of the ids.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Outputs {
    ids: *mut u8,
    positions: *mut u8,
    permutation: *mut u8,
    mapping: *mut u8,
    weights: *mut u8,
    input_weights: *const u8,
    weight_bytes: usize,
}

// SAFETY: tasks write disjoint elements.
unsafe impl Sync for Outputs {}

/// One call, with at least one bag.
struct Job<'a> {
    offsets: &'a Ints<'a>,
    bags: usize,
    ids: &'a Ints<'a>,
    size: Size,
    features: &'a Features<'a>,
    /// For each bucket and bag. They are zeros on the CPU, and not initialised on a GPU.
    lengths: &'a Tensor,
    outputs: Outputs,
    /// If there are these, each id is its own bucket, and the new lengths must equal them.
    expected: Option<&'a Ints<'a>>,
}

/// Writes the outputs, and returns the new lengths.
fn partition(
    op: &Operator<'_>,
    lengths: &Ints<'_>,
    ids: &Ints<'_>,
    features: &Features<'_>,
    outputs: Outputs,
    expected: Option<&Ints<'_>>,
) -> Result<Tensor> {
    let bags = lengths.len();
    let shape = [bags.saturating_mul(features.buckets)];
    let new_lengths = if op.device() == Device::Cpu {
        op.zeros(lengths.dtype(), &shape)?
    } else {
        // SAFETY: the kernels write every length, or fail.
        unsafe { op.uninit(lengths.dtype(), &shape)? }
    };
    if bags == 0 {
        return ids.require_len(0).map(|()| new_lengths);
    }
    let size = Size { name: if expected.is_some() { "len(bucket_mapping)" } else { "len(indices)" }, value: ids.len() };
    let offsets = &offsets_of(op, lengths, ids.len())?;
    on_device!(run(op, &Job { offsets, bags, ids, size, features, lengths: &new_lengths, outputs, expected }))?;
    Ok(new_lengths)
}
