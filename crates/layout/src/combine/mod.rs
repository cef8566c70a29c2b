//! Joins the batches of several features into one, for a lookup in all their tables.

mod batches;
mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use batches::{CLOSED, ListKind, Lists};
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::Operator;

/// One batch, made of several.
#[derive(Debug)]
#[non_exhaustive]
pub struct Combined {
    /// All indices, as `i32`.
    pub indices: Tensor,
    /// The offsets of all bags with a closing one, or else their lengths, as `i32`.
    pub bags: Tensor,
    /// An `f32` for each index, which is one where its batch had no weights. Empty if no batch had any.
    pub weights: Tensor,
}

/// Joins batches that have offsets. Each list has a vector for each batch, and empty weights stand for none.
///
/// `include_last_offsets` says which batches' offsets have a closing one. With a `batch_size`, every batch is padded to
/// that many bags with empty ones, and the indices after a closing offset join the batch's last bag. Without one, they are
/// padding, which moves to the end of the result, after its closing offset, and has weights of one.
///
/// # Errors
/// If an index, the number of indices or that of bags does not fit an `i32`, offsets do not rise from 0 to at most the
/// number of their indices, or a batch has more bags than `batch_size`.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::combine_by_offsets;
///
/// let context = Context::cpu();
/// let indices = [View::from(&[7, 8]), View::from(&[9])];
/// let offsets = [View::from(&[0, 1]), View::from(&[0, 0])];
/// let no_weights = [View::from(&[0f32; 0]); 2];
/// let batch = combine_by_offsets(&context, &indices, &offsets, &no_weights, &[false, false], None)?;
/// assert_eq!(context.to_vec::<i32>(&batch.indices)?, [7, 8, 9]);
/// assert_eq!(context.to_vec::<i32>(&batch.bags)?, [0, 1, 2, 2, 3]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "tbe_input_combine")]
pub fn combine_by_offsets(
    context: &Context,
    indices_list: &[View<'_>],
    offsets_list: &[View<'_>],
    per_sample_weights: &[View<'_>],
    include_last_offsets: &[bool],
    batch_size: Option<usize>,
) -> Result<Combined> {
    Operator::run(context, "tbe_input_combine", |op| {
        let lists = Lists {
            indices: indices_list,
            bags: offsets_list,
            weights: per_sample_weights,
            include_last_offsets: Some(include_last_offsets),
            batch_size,
        };
        combine(op, &lists)
    })
}

/// As [`combine_by_offsets`], for batches that have lengths. All indices are joined, even those after a batch's last bag.
///
/// # Errors
/// Also if a batch's lengths are negative or add up to more than the number of its indices.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::combine_by_lengths;
///
/// let context = Context::cpu();
/// let indices = [View::from(&[7, 8]), View::from(&[9])];
/// let lengths = [View::from(&[1, 1]), View::from(&[0, 1])];
/// let weights = [View::from(&[0f32; 0]), View::from(&[0.5f32])];
/// let batch = combine_by_lengths(&context, &indices, &lengths, &weights, None)?;
/// assert_eq!(context.to_vec::<i32>(&batch.bags)?, [1, 1, 0, 1]);
/// assert_eq!(context.to_vec::<f32>(&batch.weights)?, [1.0, 1.0, 0.5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "tbe_input_combine_with_length")]
pub fn combine_by_lengths(
    context: &Context,
    indices_list: &[View<'_>],
    lengths_list: &[View<'_>],
    per_sample_weights: &[View<'_>],
    batch_size: Option<usize>,
) -> Result<Combined> {
    Operator::run(context, "tbe_input_combine_with_length", |op| {
        let lists = Lists {
            indices: indices_list,
            bags: lengths_list,
            weights: per_sample_weights,
            include_last_offsets: None,
            batch_size,
        };
        combine(op, &lists)
    })
}

/// The results, which have room for all batches.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Job {
    indices: *mut i32,
    bags: *mut i32,
    /// Null if no batch has any.
    weights: *mut f32,
    index_count: usize,
    /// With the closing offset, which the last batch writes.
    bag_count: usize,
    /// What the bags are.
    kind: ListKind,
    /// Whether the indices after a batch's closing offset go after those of all batches.
    moves_padding: u32,
}

// SAFETY: tasks write disjoint elements.
unsafe impl Sync for Job {}

fn combine(op: &Operator<'_>, lists: &Lists<'_>) -> Result<Combined> {
    let plan = lists.plan(op)?;
    let kind = lists.bags_kind();
    let bag_count = plan.bags + usize::from(kind == ListKind::Offsets);
    // SAFETY: the batches cover the results, and both back ends write all their words, or fail.
    let list = |dtype, len| unsafe { op.uninit(dtype, &[len]) };
    let indices = list(DType::I32, plan.indices)?;
    let bags = list(DType::I32, bag_count)?;
    let weights = list(DType::F32, if plan.is_weighted { plan.indices } else { 0 })?;
    let moves_padding = lists.batch_size.is_none() && plan.batches.iter().any(|batch| batch.flags & CLOSED != 0);
    let job = Job {
        indices: indices.data(),
        bags: bags.data(),
        weights: if plan.is_weighted { weights.data() } else { std::ptr::null_mut() },
        index_count: plan.indices,
        bag_count,
        kind,
        moves_padding: moves_padding.into(),
    };
    on_device!(run(op, &plan.batches, &job))?;
    Ok(Combined { indices, bags, weights })
}
