//! One thread walks the groups: there is little to do for each row.

use super::{NVFP4_RANGE, RowPlaces, TILE_ROWS};
use crate::formats::micro_index;
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_segments::check::within;
use fbgemm_segments::{Ints, Operator};
use std::ops::Range;

struct Group {
    rows: Range<usize>,
    first_scale_row: usize,
}

/// The groups, and then one more with the rows that are left.
fn groups(sizes: &Ints<'_>, rows: usize) -> Result<Vec<Group>> {
    let host_sizes = sizes.host()?;
    let mut groups = Vec::with_capacity(sizes.len() + 1);
    let mut first = 0;
    let mut first_scale_row = 0;
    for at in 0..sizes.len() {
        let size = within(sizes.name(), at, host_sizes.get(at), 0, rows - first)?;
        groups.push(Group { rows: first..first + size, first_scale_row });
        first += size;
        first_scale_row += size.next_multiple_of(TILE_ROWS);
    }
    groups.push(Group { rows: first..rows, first_scale_row });
    Ok(groups)
}

/// # Safety
/// The list must be of `i32` or `i64` and have this element, and nothing else may be using it.
unsafe fn store(list: &Tensor, at: usize, value: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match list.dtype() {
            DType::I64 => list.data::<i64>().add(at).write(value as i64),
            _ => list.data::<i32>().add(at).write(value as i32),
        }
    }
}

/// # Safety
/// The lists must have the type of `sizes` and their lengths for these rows, and nothing else may be using them.
pub(super) unsafe fn locate_rows(
    _: &Operator<'_>,
    sizes: &Ints<'_>,
    rows: usize,
    places: &RowPlaces<Tensor>,
) -> Result<()> {
    for (index, group) in groups(sizes, rows)?.into_iter().enumerate() {
        // SAFETY: the caller's promise, and the groups lie within the rows.
        unsafe {
            store(&places.starts, index, group.first_scale_row);
            for (within, row) in group.rows.enumerate() {
                store(&places.groups, row, index);
                store(&places.within, row, within);
            }
        }
    }
    Ok(())
}

/// # Safety
/// `scales` must have an `f32` for each group, and nothing else may be using it.
pub(super) unsafe fn global_scales(_: &Operator<'_>, sizes: &Ints<'_>, amax: View<'_>, scales: &Tensor) -> Result<()> {
    let amax = amax.as_slice::<f32>()?;
    for (index, group) in groups(sizes, amax.len())?.into_iter().take(sizes.len()).enumerate() {
        let largest = amax[group.rows].iter().copied().fold(0.0, f32::max).abs();
        // SAFETY: the caller's promise.
        unsafe { scales.data::<f32>().add(index).write((NVFP4_RANGE / largest).min(f32::MAX)) };
    }
    Ok(())
}

/// # Safety
/// `tiles` must have room for the matrix `scales` in any groups, and nothing else may be using it.
pub(super) unsafe fn swizzle_scales(
    _: &Operator<'_>,
    sizes: &Ints<'_>,
    scales: View<'_>,
    tiles: &Tensor,
) -> Result<()> {
    let columns = scales.shape()[1];
    let bytes = scales.as_bytes()?;
    for group in groups(sizes, scales.shape()[0])? {
        for (row, scale_row) in group.rows.zip(group.first_scale_row..) {
            for (column, &scale) in bytes[row * columns..][..columns].iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { tiles.data::<u8>().add(micro_index(scale_row, column, columns)).write(scale) };
            }
        }
    }
    Ok(())
}
