//! Finds the distinct ids of each table in a batch, so that each is looked up once.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::lists;
use fbgemm_core::internal::backend::MAX_SORTED;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, SUMMABLE, ScanKind, check, cumsum, scatter_add};

/// The ids of `count` features, with `batch` bags each. On the CPU the offsets rise from 0 to the number of ids.
struct Features<'a> {
    offsets: Ints<'a>,
    indices: Ints<'a>,
    count: usize,
    batch: usize,
}

impl<'a> Features<'a> {
    /// `split` gives the features and the batch size for a number of bags.
    fn new(
        op: &Operator<'_>,
        offsets: View<'a>,
        indices: View<'a>,
        split: impl FnOnce(usize) -> [usize; 2],
    ) -> Result<Self> {
        let offsets = Ints::offsets(op, "offsets", offsets)?;
        let indices = Ints::vector(op, "indices", indices)?;
        let [count, batch] = split(offsets.len() - 1);
        if count * batch != offsets.len() - 1 || count > MAX_SORTED {
            let sentence = format_args!(
                "`offsets` has {} entries, but needs one more than {count} features times {batch} bags",
                offsets.len()
            );
            return Err(Error::bad_argument("offsets", sentence));
        }
        check::partition(op, &offsets, indices.len())?;
        Ok(Self { offsets, indices, count, batch })
    }
}

/// The lowest and the highest of some ids. Without any, `min` is above `max`.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct IdRange {
    min: i64,
    max: i64,
}

impl IdRange {
    const EMPTY: Self = Self { min: i64::MAX, max: i64::MIN };

    fn union(self, other: Self) -> Self {
        Self { min: self.min.min(other.min), max: self.max.max(other.max) }
    }
}

/// What the host needs to plan the sort.
struct Survey {
    /// Of each feature.
    id_ranges: Vec<IdRange>,
    tables: Vec<i64>,
    bases: Vec<i64>,
}

/// What a back end makes of a batch: the fields of [`Unique`] but its offsets.
struct Deduplicated {
    lengths: Tensor,
    indices: Tensor,
    reverse_indices: Tensor,
}

/// A table for each feature.
struct Tables {
    /// One more than each feature's highest id.
    sizes: Tensor,
    /// The numbers from 0 to that of the features.
    offsets: Tensor,
}

/// What is done with one feature's ids.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct FeaturePlan {
    /// An id plus this, wrapping, is a key that sorts after those of earlier tables.
    shift: u64,
    /// The features of its table.
    first: usize,
    end: usize,
}

/// A plan for each feature, and the bits of a key. Only the ids that occur take up keys, which shortens the sort.
fn plan(tables: &[i64], bases: &[i64], id_ranges: &[IdRange]) -> Result<(Vec<FeaturePlan>, u32)> {
    let mut plans = Vec::with_capacity(id_ranges.len());
    let mut keys = 0i128;
    for table in tables.windows(2) {
        let first = table[0] as usize;
        let end = table[1] as usize;
        let used = (first..end).filter(|&feature| id_ranges[feature].min <= id_ranges[feature].max);
        let linear = |feature: usize, id: i64| i128::from(bases[feature]) + i128::from(id);
        let low = used.clone().map(|feature| linear(feature, id_ranges[feature].min)).min().unwrap_or(0);
        let high = used.map(|feature| linear(feature, id_ranges[feature].max)).max().unwrap_or(-1);
        plans.extend((first..end).map(|at| FeaturePlan {
            shift: (keys - low + i128::from(bases[at])) as u64,
            first,
            end,
        }));
        keys += high - low + 1;
    }
    let Ok(last) = u64::try_from((keys - 1).max(1)) else {
        let sentence = format_args!("`indices` span {keys} values in all tables, over the limit of 2^64");
        return Err(Error::bad_argument("indices", sentence));
    };
    Ok((plans, last.ilog2() + 1))
}

/// A batch without repeated ids.
#[derive(Debug)]
#[non_exhaustive]
pub struct Unique {
    /// Each table's distinct ids shared evenly among its bags, the first of which get one more. Of the offsets' type.
    pub lengths: Tensor,
    /// The closed offsets of those lengths.
    pub offsets: Tensor,
    /// The distinct ids of one table after another, in rising order.
    pub indices: Tensor,
    /// For each id of the batch, its position among the distinct ones, as `i64`.
    pub reverse_indices: Tensor,
}

/// The distinct ids of each table of a batch whose bags are ordered by feature. This waits for a GPU.
///
/// Table `t` has the features from `hash_size_offsets[t]` to the next such offset. Two of its ids are the same if they
/// are after adding their features' entries of `hash_size_cumsum`, which has one for each feature and a last one.
///
/// # Errors
/// If `offsets` do not rise from 0 to the number of `indices` with as many bags for each feature, or
/// `hash_size_offsets` do not rise from 0 to the number of features.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// // Two features of one table, with one bag each.
/// let context = Context::cpu();
/// let ids = View::from(&[7, 2, 7, 5]);
/// let offsets = View::from(&[0, 2, 4]);
/// let unique = fbgemm_jagged::unique_indices(&context, View::from(&[0, 0, 9]), View::from(&[0, 2]), offsets, ids)?;
/// assert_eq!(context.to_vec::<i32>(&unique.indices)?, [2, 5, 7]);
/// assert_eq!(context.to_vec::<i64>(&unique.reverse_indices)?, [2, 0, 2, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_unique_indices")]
pub fn unique_indices<'a>(
    context: &Context,
    hash_size_cumsum: impl Into<View<'a>>,
    hash_size_offsets: impl Into<View<'a>>,
    offsets: impl Into<View<'a>>,
    indices: impl Into<View<'a>>,
) -> Result<Unique> {
    let hash_size_cumsum = hash_size_cumsum.into();
    let hash_size_offsets = hash_size_offsets.into();
    let offsets = offsets.into();
    let indices = indices.into();
    Operator::run(context, "jagged_unique_indices", |op| {
        let bases = Ints::offsets(op, "hash_size_cumsum", hash_size_cumsum)?;
        let tables = Ints::offsets(op, "hash_size_offsets", hash_size_offsets)?;
        let count = bases.len() - 1;
        if indices.len() > MAX_SORTED {
            return Err(Error::invalid("indices", format_args!("at most {MAX_SORTED} long"), indices.len()));
        }
        let features = Features::new(op, offsets, indices, |bags| [count, bags / count.max(1)])?;
        let Survey { id_ranges, tables, bases } = on_device!(survey(op, &features, &tables, &bases))?;
        op.check()?;
        let host = Operator { context: &Context::cpu(), ..*op };
        check::partition(&host, &Ints::new(&host, "hash_size_offsets", View::from(&tables))?, count)?;

        let (plans, bits) = plan(&tables, &bases, &id_ranges)?;
        let Deduplicated { lengths, indices, reverse_indices } = on_device!(unique(op, &features, &plans, bits))?;
        let offsets = cumsum(op, &Ints::new(op, "lengths", lengths.view())?, 1, ScanKind::Complete, offsets.shape())?;
        Ok(Unique { lengths, offsets, indices, reverse_indices })
    })
}

/// `hash_size_cumsum` and `hash_size_offsets` for [`unique_indices`], in the type of `indices`, where each
/// feature is a table whose size is one more than its greatest id in this batch.
///
/// # Errors
/// If `offsets` do not rise from 0 to the number of `indices`, with `batch_size` bags for each feature.
pub fn table_bounds<'a>(
    context: &Context,
    offsets: impl Into<View<'a>>,
    indices: impl Into<View<'a>>,
    batch_size: usize,
) -> Result<(Tensor, Tensor)> {
    let offsets = offsets.into();
    let indices = indices.into();
    Operator::run(context, "jagged_hash_size_cumsum", |op| {
        if batch_size == 0 {
            return Err(Error::invalid("batch_size", "at least 1", 0));
        }
        let features = Features::new(op, offsets, indices, |bags| [bags / batch_size, batch_size])?;
        let tables = on_device!(hash_sizes(op, &features))?;
        let sizes = Ints::new(op, "indices", tables.sizes.view())?;
        let hash_size_cumsum = cumsum(op, &sizes, 1, ScanKind::Complete, tables.offsets.shape())?;
        Ok((hash_size_cumsum, tables.offsets))
    })
}

/// For each of `num_unique_indices` distinct ids, a row of `f32`: the sum of its `weights`, and how many those are.
///
/// # Errors
/// If a reverse index is out of range, or there is not one floating-point weight for each.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::sum_and_count;
///
/// let context = Context::cpu();
/// let pairs = sum_and_count(&context, &[0.5f32, 4.0, 1.0], &[0, 1, 0], 2)?;
/// assert_eq!(context.to_vec::<f32>(&pairs)?, [1.5, 2.0, 4.0, 1.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_acc_weights_and_counts")]
pub fn sum_and_count<'a>(
    context: &Context,
    weights: impl Into<View<'a>>,
    reverse_indices: impl Into<View<'a>>,
    num_unique_indices: usize,
) -> Result<Tensor> {
    let weights = weights.into();
    let reverse_indices = reverse_indices.into();
    use lists::cpu;
    #[cfg(feature = "gpu")]
    use lists::gpu;
    Operator::run(context, "jagged_acc_weights_and_counts", |op| {
        let indices = Ints::vector(op, "reverse_indices", reverse_indices)?;
        validate::vector("weights", &weights, SUMMABLE, op)?;
        validate::len("weights", &weights, indices.len())?;
        let pairs = on_device!(weights_and_ones(op, Dense::new(op, weights)?.view()))?;
        scatter_add(op, "weights", pairs.view(), &indices, num_unique_indices)
    })
}
