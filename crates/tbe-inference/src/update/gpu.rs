//! The launchers of `update.cu`.

use super::Updates;
use crate::RowType;
use crate::numbers::{MANAGED, MANAGED_CACHING, SPARSE_TYPE_COUNT, SPARSE_TYPES};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, View, ViewMut};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator};

const THREADS: u32 = 256;
/// The lanes that copy a row.
const LANES: usize = 16;

#[derive(Kernel)]
#[kernel(file = "update.cu", constants(THREADS, LANES, MANAGED, MANAGED_CACHING, SPARSE_TYPE_COUNT))]
#[entry(scatter_rows(ScatterRowsParams), threads = THREADS)]
#[entry(update_described(DescribedParams), threads = THREADS)]
struct UpdateKernel;

#[repr(C)]
#[derive(DeviceType)]
struct ByteBuffer {
    data: *mut u8,
    len: usize,
}

impl ByteBuffer {
    fn of(view: View<'_>) -> Self {
        Self { data: view.as_ptr().cast_mut(), len: view.len() }
    }

    fn or_empty(view: &Option<ViewMut<'_>>) -> Self {
        view.as_ref().map_or(Self { data: std::ptr::null_mut(), len: 0 }, |view| Self::of(view.view()))
    }
}

#[repr(C)]
#[derive(DeviceType)]
struct ScatterRowsParams {
    checks: Checks,
    indices: DeviceInts,
    from: ByteBuffer,
    to: ByteBuffer,
    count: usize,
    /// Of each row of `from`.
    used_bytes: usize,
    /// Of each row of `to`.
    row_bytes: usize,
}

#[repr(C)]
#[derive(DeviceType)]
struct DescribedParams {
    checks: Checks,
    placements: DeviceInts,
    starts: DeviceInts,
    columns: DeviceInts,
    tables: DeviceInts,
    rows: DeviceInts,
    offsets: DeviceInts,
    lines: DeviceInts,
    dev_weights: ByteBuffer,
    uvm_weights: ByteBuffer,
    cache: ByteBuffer,
    types: ByteBuffer,
    from: ByteBuffer,
    cache_lines: usize,
    line_bytes: usize,
    row_alignment: usize,
    types_name: u32,
    sparse_types: [RowType; SPARSE_TYPE_COUNT],
}

fn blocks(rows: usize) -> usize {
    grid_stride_blocks(rows, THREADS as usize / LANES)
}

pub(super) fn scatter(
    op: &Operator<'_>,
    from: View<'_>,
    indices: Option<&Ints<'_>>,
    to: ViewMut<'_>,
    row_bytes: usize,
) -> Result<()> {
    Stream::run(op, |stream| {
        let params = ScatterRowsParams {
            checks: checks(op, stream),
            indices: DeviceInts::or_none(indices),
            from: ByteBuffer::of(from),
            to: ByteBuffer::of(to.view()),
            count: from.shape()[0],
            used_bytes: from.shape()[1],
            row_bytes,
        };
        // SAFETY: `to` is exclusively borrowed, and the kernel checks each index against its size.
        unsafe { stream.launch(UpdateKernel.scatter_rows(), blocks(params.count), &params) }
    })
}

pub(super) fn described(op: &Operator<'_>, updates: Updates<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let params = DescribedParams {
            checks: checks(op, stream),
            placements: updates.placements.device(),
            starts: updates.starts.device(),
            columns: updates.columns.device(),
            tables: updates.tables.device(),
            rows: updates.rows.device(),
            offsets: updates.offsets.device(),
            lines: DeviceInts::or_none(updates.lines.as_ref()),
            dev_weights: ByteBuffer::or_empty(&updates.dev_weights),
            uvm_weights: ByteBuffer::or_empty(&updates.uvm_weights),
            cache: ByteBuffer::or_empty(&updates.cache),
            types: ByteBuffer::of(updates.types.view()),
            from: ByteBuffer::of(updates.bytes.view()),
            cache_lines: updates.cache_lines,
            line_bytes: updates.line_bytes,
            row_alignment: updates.row_alignment,
            types_name: name_id("weights_tys"),
            sparse_types: SPARSE_TYPES,
        };
        // SAFETY: the three buffers are exclusively borrowed, and the kernel checks every value against their sizes.
        unsafe { stream.launch(UpdateKernel.update_described(), blocks(updates.rows.len()), &params) }
    })
}
