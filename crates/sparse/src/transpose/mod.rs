//! Sorting a batch of lookups by row, as the backward pass of an embedding needs them.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::backend::MAX_SORTED;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check};

/// How [`transpose_lookups`] records where a lookup came from, given `T` features.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Origin<'a> {
    /// `feature << bits | sample`, as `i32`.
    Bag {
        /// The bits of a sample's number.
        bits: u32,
    },
    /// As [`Origin::Bag`], where features have different numbers of bags.
    MappedBag {
        /// The bits of a sample's number.
        bits: u32,
        /// That `i32` for each bag.
        map: View<'a>,
    },
    /// `position * T + feature`, as `i64`, with the position among all indices.
    Position,
    /// The same, with the position in the bag.
    PositionInBag,
}

/// What [`transpose_lookups`] returns. Rows are numbered through all tables, and have the type of the indices.
#[derive(Debug)]
#[non_exhaustive]
pub struct Transposed {
    /// The row of each lookup.
    pub rows: Tensor,
    /// The same in ascending order. Equal rows keep their order.
    pub sorted_rows: Tensor,
    /// The [`Origin`] of each sorted lookup.
    pub origins: Tensor,
    /// Each distinct row, and then zeros.
    pub distinct_rows: Tensor,
    /// The lookups of each distinct row, as `i32`, and then zeros.
    pub run_lengths: Tensor,
    /// The number of distinct rows, as one `i32`.
    pub runs: Tensor,
    /// The prefix sums of `run_lengths`, after a leading zero.
    pub run_offsets: Tensor,
}

/// Sorts lookups by row, and finds the runs of equal rows. This never waits for a GPU.
///
/// `first_rows` has the first row of each feature's table, and one more element. `offsets` bound the bags of `indices`,
/// feature by feature. Rows are below `2^bits`. The lists of runs have `room` elements, or else one for each lookup.
///
/// # Errors
/// If the offsets do not ascend from 0 to the number of indices, a row or an origin does not fit its bits, the runs
/// need more room, or there are 2^31 - 2^13 lookups or bags.
pub fn transpose_lookups<'a>(
    context: &Context,
    first_rows: impl Into<View<'a>>,
    bits: u32,
    indices: impl Into<View<'a>>,
    offsets: impl Into<View<'a>>,
    origin: Origin<'_>,
    room: Option<usize>,
) -> Result<Transposed> {
    Operator::run(context, "transpose_embedding_input", |op| {
        let first_rows = Ints::offsets(op, "hash_size_cumsum", first_rows.into())?;
        let indices = Ints::vector(op, "indices", indices.into())?;
        let offsets = Ints::offsets(op, "offsets", offsets.into())?;
        let features = first_rows.len() - 1;
        let bags = offsets.len() - 1;
        let count = indices.len();
        if bits > 64 {
            return Err(Error::invalid("total_hash_size_bits", "at most 64", bits));
        } else if count.max(bags) >= MAX_SORTED {
            let sentence = format_args!(
                "there must be fewer than 2^31 - 2^13 `indices` and bags, but there are {count} and {bags}"
            );
            return Err(Error::bad_argument("indices", sentence));
        }
        let kind = match origin {
            Origin::Bag { .. } | Origin::MappedBag { .. } => OriginKind::Bag,
            Origin::Position => OriginKind::Position,
            Origin::PositionInBag => OriginKind::PositionInBag,
        };
        let sample_bits = if let Origin::Bag { bits } | Origin::MappedBag { bits, .. } = origin { bits } else { 0 };
        let map = if let Origin::MappedBag { map, .. } = origin {
            validate::dtype("vbe_b_t_map", &map, &[DType::I32])?;
            validate::len("vbe_b_t_map", &map, bags)?;
            Some(Ints::new(op, "vbe_b_t_map", map)?)
        } else {
            None
        };
        let samples = if map.is_some() { 0 } else { bags / features.max(1) };
        if map.is_none() && samples * features != bags {
            let sentence = format_args!("the {bags} bags of `offsets` do not divide among {features} features");
            return Err(Error::bad_argument("offsets", sentence));
        } else if kind == OriginKind::Bag
            && (sample_bits > 32 || samples > 1 << sample_bits || features > 1 << (32 - sample_bits))
        {
            let sentence = format_args!(
                "with `info_B_num_bits` of {sample_bits}, 32 bits cannot hold {features} features and {samples} samples"
            );
            return Err(Error::bad_argument("info_B_num_bits", sentence));
        }
        check::partition(op, &offsets, count)?;

        let dtype = indices.dtype();
        let room = room.unwrap_or(count);
        // SAFETY: both back ends write every element, or fail.
        let list = |dtype, len| unsafe { op.uninit(dtype, &[len]) };
        let result = Transposed {
            rows: list(dtype, count)?,
            sorted_rows: list(dtype, count)?,
            origins: list(if kind == OriginKind::Bag { DType::I32 } else { DType::I64 }, count)?,
            distinct_rows: list(dtype, room)?,
            run_lengths: list(DType::I32, room)?,
            runs: list(DType::I32, 1)?,
            run_offsets: list(DType::I32, room + 1)?,
        };
        let bits = bits.clamp(1, 8 * dtype.size() as u32 - 1);
        on_device!(run(op, &Lookups { first_rows, indices, offsets, map, samples, kind, sample_bits, bits }, &result))?;
        Ok(result)
    })
}

/// An [`Origin`] without its fields.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[repr(u32)]
enum OriginKind {
    Bag,
    Position,
    PositionInBag,
}

struct Lookups<'a> {
    first_rows: Ints<'a>,
    indices: Ints<'a>,
    offsets: Ints<'a>,
    map: Option<Ints<'a>>,
    samples: usize,
    kind: OriginKind,
    sample_bits: u32,
    /// Of a row, from 1 to 63.
    bits: u32,
}

/// What errors call the count of distinct rows, and a map's features.
const RUNS: &str = "the number of distinct rows";
const FEATURES: &str = "the features of vbe_b_t_map";
