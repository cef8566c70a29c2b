//! The launchers of `update.cu`.

use super::Updates;
use crate::kernels::UPDATE;
use fbgemm_core::{Result, View, ViewMut};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator};

const THREADS: u32 = 256;
/// The lanes that copy a row.
const LANES: usize = 16;

#[repr(C)]
struct Bytes(*const u8, usize);

impl Bytes {
    fn of(view: Option<View<'_>>) -> Self {
        view.map_or(Self(std::ptr::null(), 0), |view| Self(view.as_ptr(), view.len()))
    }
}

#[repr(C)]
struct Place {
    checks: Checks,
    indices: DeviceInts,
    buffers: [Bytes; 2],
    sizes: [usize; 3],
}

#[repr(C)]
struct Described {
    checks: Checks,
    lists: [DeviceInts; 7],
    buffers: [Bytes; 5],
    sizes: [usize; 3],
    types_name: u32,
}

fn grid(rows: usize) -> Grid {
    Grid::covering(rows, THREADS as usize / LANES, THREADS)
}

pub(super) fn place(
    op: &Operator<'_>,
    from: View<'_>,
    indices: Option<&Ints<'_>>,
    to: ViewMut<'_>,
    row_bytes: usize,
) -> Result<()> {
    Stream::run(op, |stream| {
        let buffers = [Some(from), Some(to.view())].map(Bytes::of);
        let sizes = [from.shape()[0], from.shape()[1], row_bytes];
        let params = Place { checks: checks(op, stream), indices: DeviceInts::or_none(indices), buffers, sizes };
        // SAFETY: `to` is exclusively borrowed, and the kernel checks each index against its size.
        unsafe { stream.launch_untyped(UPDATE.general(), "place_rows", grid(sizes[0]), &params) }
    })
}

pub(super) fn described(op: &Operator<'_>, updates: Updates<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let Updates { placements, starts, columns, tables, rows, offsets, lines, cache_shape, .. } = &updates;
        let lists =
            [Some(placements), Some(starts), Some(columns), Some(tables), Some(rows), Some(offsets), lines.as_ref()];
        let [own, managed, cache] = updates.buffers.each_ref().map(|buffer| buffer.as_ref().map(ViewMut::view));
        let params = Described {
            checks: checks(op, stream),
            lists: lists.map(DeviceInts::or_none),
            buffers: [own, managed, cache, Some(updates.types.view()), Some(updates.bytes.view())].map(Bytes::of),
            sizes: [cache_shape[0], cache_shape[1], updates.row_alignment],
            types_name: name_id("weights_tys"),
        };
        // SAFETY: the three buffers are exclusively borrowed, and the kernel checks every value against their sizes.
        unsafe { stream.launch_untyped(UPDATE.general(), "update_described", grid(rows.len()), &params) }
    })
}
