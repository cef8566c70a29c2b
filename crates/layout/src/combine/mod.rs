//! Joins the batches of several features into one, for a lookup in all their tables.

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, INDICES};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;
use fbgemm_segments::check::Violation;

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
/// that many bags with empty ones.
///
/// # Errors
/// If an index or the number of indices does not fit an `i32`, offsets do not rise from 0 to at most the number of
/// their indices (exactly that, if closed), or a batch has more bags than `batch_size`.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::combine_by_offsets;
///
/// let context = Context::cpu();
/// let (indices, offsets) = ([View::from(&[7, 8]), View::from(&[9])], [View::from(&[0, 1]), View::from(&[0, 0])]);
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
        combine(op, [indices_list, offsets_list, per_sample_weights], Some(include_last_offsets), batch_size)
    })
}

/// As [`combine_by_offsets`], for batches that have lengths.
///
/// # Errors
/// Also if a batch's lengths are negative or do not add up to the number of its indices.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::combine_by_lengths;
///
/// let context = Context::cpu();
/// let (indices, lengths) = ([View::from(&[7, 8]), View::from(&[9])], [View::from(&[1, 1]), View::from(&[0, 1])]);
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
        combine(op, [indices_list, lengths_list, per_sample_weights], None, batch_size)
    })
}

// The kinds of list, and their arguments' names. `combine.cu` knows the numbers.
const IDS: u32 = 0;
const OFFSETS: u32 = 1;
const LENGTHS: u32 = 2;
const WEIGHTS: u32 = 3;
const NAMES: [&str; 4] = ["indices_list", "offsets_list", "lengths_list", "per_sample_weights"];

/// One list, and the words of a result that it fills. Those run up to the next part's first.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct Part {
    from: usize,
    to: usize,
    stride: usize,
    count: usize,
    /// The elements that are copied: all but a closing offset. The other words get the filler.
    bags: usize,
    /// The words of the parts before this one.
    first: usize,
    /// The number of the batch's indices.
    limit: usize,
    kind: u32,
    wide: u32,
    list: u32,
    /// Added to each element.
    shift: u32,
    filler: u32,
    unused: u32,
}

/// Words a fault. The first number has the list, its kind, and 0 for too low, 1 for too high or 2 for a wrong sum.
fn describe([what, position, found, bound]: [i64; 4]) -> Error {
    let name = format!("{}[{}]", NAMES[(what >> 4 & 3) as usize], what >> 8);
    match what & 15 {
        0 => Violation::AtLeast.error(&name, position as usize, found, bound),
        1 => Violation::AtMost.error(&name, position as usize, found, bound),
        _ => Error::invalid(name, format_args!("of sum {bound}"), format_args!("of sum {found}")),
    }
}

fn combine(
    op: &Operator<'_>,
    lists: [&[View<'_>]; 3],
    closed: Option<&[bool]>,
    size: Option<usize>,
) -> Result<Combined> {
    let kinds = [IDS, if closed.is_some() { OFFSETS } else { LENGTHS }, WEIGHTS];
    let batches = lists[0].len();
    let counts = kinds.iter().zip(lists).map(|(&kind, list)| (NAMES[kind as usize], list.len()));
    for (name, count) in counts.chain(closed.map(|closed| ("include_last_offsets", closed.len()))) {
        if count != batches || batches == 0 {
            return Err(Error::invalid(name, format_args!("{} long", batches.max(1)), format_args!("{count} long")));
        }
    }
    let weighted = lists[2].iter().any(|weights| !weights.is_empty());

    // For each result, its parts, whose `to` and `first` count from its start, and its length.
    let mut results: [(Vec<Part>, usize); 3] = Default::default();
    for batch in 0..batches {
        let before = results[0].1;
        let limit = lists[0][batch].len();
        if before.saturating_add(limit) > i32::MAX as usize {
            return Err(Error::invalid(NAMES[0], "at most 2^31 - 1 indices in all", before.saturating_add(limit)));
        }
        for ((kind, list), (parts, len)) in kinds.into_iter().zip(lists).zip(&mut results) {
            let view = list[batch];
            let name = NAMES[kind as usize];
            let count = view.len();
            let end = (before + limit) as u32;
            if kind != WEIGHTS || count > 0 {
                validate::vector(name, &view, if kind == WEIGHTS { &[DType::F32] } else { INDICES }, op)?;
            }
            let bags = count.saturating_sub((kind == OFFSETS && closed.is_some_and(|closed| closed[batch])).into());
            let (words, shift, filler) = match kind {
                IDS => (limit, 0, 0),
                WEIGHTS if count > 0 => validate::len(name, &view, limit).map(|()| (limit, 0, 0))?,
                WEIGHTS => (if weighted { limit } else { 0 }, 0, 1f32.to_bits()),
                _ if size.is_some_and(|size| size < bags) => {
                    return Err(Error::invalid("batch_size", format_args!("at least {bags}"), size.unwrap_or(0)));
                }
                _ if bags == 0 && limit > 0 => {
                    return Err(Error::invalid(name, format_args!("the bags of {limit} indices"), "without a bag"));
                }
                OFFSETS => (size.unwrap_or(bags).saturating_add((batch + 1 == batches).into()), before as u32, end),
                _ => (size.unwrap_or(bags), 0, 0),
            };
            let from = view.as_ptr().expose_provenance();
            let stride = view.strides().first().copied().unwrap_or(1);
            let wide = (view.dtype() == DType::I64).into();
            let list = batch as u32;
            let first = *len;
            parts.push(Part {
                from,
                to: 0,
                stride,
                count,
                bags,
                first,
                limit,
                kind,
                wide,
                list,
                shift,
                filler,
                unused: 0,
            });
            *len = len.saturating_add(words);
        }
    }

    let mut all = Vec::with_capacity(3 * batches);
    let mut words = 0;
    let mut allocate = |dtype: DType, (parts, len): &(Vec<Part>, usize)| {
        // SAFETY: the parts cover the result, and both back ends write all their words, or fail.
        let result = unsafe { op.uninit(dtype, &[*len])? };
        let address = result.data::<u8>().expose_provenance();
        all.extend(parts.iter().map(|part| Part { to: address + 4 * part.first, first: words + part.first, ..*part }));
        words += len;
        Ok::<_, Error>(result)
    };
    let indices = allocate(DType::I32, &results[0])?;
    let bags = allocate(DType::I32, &results[1])?;
    let weights = allocate(DType::F32, &results[2])?;
    on_device!(run(op, &all, words))?;
    Ok(Combined { indices, bags, weights })
}

mod cpu;

#[cfg(feature = "gpu")]
mod gpu {
    use super::{Operator, Part, Result, describe};
    use fbgemm_gpu::{FaultSink, Grid, Stream};

    #[repr(C)]
    struct Params {
        faults: FaultSink,
        parts: *const Part,
        words: usize,
        count: u32,
    }

    pub(super) fn run(op: &Operator<'_>, parts: &[Part], words: usize) -> Result<()> {
        Stream::run(op, |stream| {
            let faults = stream.fault_sink(op.name, describe, true);
            let table = stream.upload(parts)?;
            let params = Params { faults, parts: table.data(), words, count: parts.len() as u32 };
            let grid = Grid::covering(words, 512, 256);
            // SAFETY: each part describes a list of `count` elements, and its words of a result.
            unsafe { stream.launch_untyped(crate::kernels::COMBINE.general(), "combine_lists", grid, &params) }
        })
    }
}
