//! Stacks: groups of consecutive rows, such as the tokens of each expert, where each has whole tiles of micro scales.
//!
//! ```text
//! sizes  [2, 0, 1], and 4 rows
//! starts [0, 128, 128, 256]    the first row of each group among the scales, and their end
//! groups [0, 0, 2, 3]          the rows after the last group count as one more
//! within [0, 1, 0, 0]
//! ```

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::quantize::Source;
use crate::{Granularity, Quantizer};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// The rows of a tile of swizzled scales.
const TILE_ROWS: usize = 128;
/// The largest E4M3 scale times the largest FP4 code.
const NVFP4_RANGE: f32 = 448.0 * 6.0;

/// The three lists of the picture above.
#[derive(Clone, Copy, Debug)]
pub struct RowPlaces<List> {
    pub starts: List,
    pub groups: List,
    pub within: List,
}

/// The rows of scales that are enough for any sizes of the groups.
pub(crate) fn scale_rows(rows: usize, groups: usize) -> Result<usize> {
    let padded = rows.saturating_add(groups.saturating_mul(TILE_ROWS));
    if padded >= 1 << 30 {
        let sentence =
            format_args!("the {groups} groups of `m_sizes` and their {rows} rows need 2^30 rows of scales or more");
        return Err(Error::bad_argument("m_sizes", sentence));
    }
    Ok(padded.next_multiple_of(TILE_ROWS))
}

/// The lists have the type of `sizes`.
pub fn locate_rows(context: &Context, sizes: View<'_>, rows: usize) -> Result<RowPlaces<Tensor>> {
    Operator::run(context, "locate_rows", |op| {
        let sizes = Ints::new(op, "m_sizes", sizes)?;
        scale_rows(rows, sizes.len())?;
        // SAFETY: both back ends write every element, or fail.
        let list = |len| unsafe { op.uninit(sizes.dtype(), &[len]) };
        let places = RowPlaces { starts: list(sizes.len() + 1)?, groups: list(rows)?, within: list(rows)? };
        // SAFETY: the lists are new, and have these lengths and this type.
        unsafe { on_device!(locate_rows(op, &sizes, rows, &places))? };
        Ok(places)
    })
}

/// For each group, the NVFP4 global scale that uses the whole range of the scales, or else the largest `f32`.
pub fn global_scales(context: &Context, values: View<'_>, sizes: View<'_>) -> Result<Tensor> {
    Operator::run(context, "calculate_group_max", |op| {
        let sizes = Ints::new(op, "m_sizes", sizes)?;
        let amax =
            Quantizer::largest(Granularity::Row).named("calculate_group_max").measure(op, &Source::new(values))?;
        scale_rows(amax.view().len(), sizes.len())?;
        // SAFETY: both back ends write every element, or fail.
        let scales = unsafe { op.uninit(DType::F32, &[sizes.len()])? };
        // SAFETY: the result is new and has an `f32` for each group, and `amax` has one for each row.
        unsafe { on_device!(global_scales(op, &sizes, amax.view(), &scales))? };
        Ok(scales)
    })
}

/// Lays a plain matrix of scales of one byte out in the tiles of its groups. The padding is zero.
pub fn swizzle_scales(context: &Context, scales: View<'_>, sizes: View<'_>) -> Result<Tensor> {
    Operator::run(context, "swizzle_scales", |op| {
        validate::device("scales", &scales, op)?;
        validate::dtype("scales", &scales, &[DType::U8])?;
        let [rows, columns] = validate::axes("scales", &scales)?;
        let sizes = Ints::new(op, "m_sizes", sizes)?;
        let tiles = op.zeros(DType::U8, &[scale_rows(rows, sizes.len())?, columns.next_multiple_of(4)])?;
        let scales = Dense::new(op, scales)?;
        // SAFETY: the scales are a contiguous matrix of bytes, and the result is new and has room for any groups.
        unsafe { on_device!(swizzle_scales(op, &sizes, scales.view(), &tiles))? };
        Ok(tiles)
    })
}
