//! The launchers of `remap.cu`.

use super::{Map, NAME};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator, check};
use fbgemm_tbe_common::internal::BoundsReport;
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use std::ffi::c_void;

const THREADS: u32 = DeviceBatch::THREADS;
const LOOKUPS_PER_THREAD: usize = 4;

#[derive(Kernel)]
#[kernel(file = "remap.cu", constants(THREADS, LOOKUPS_PER_THREAD))]
#[entry(remap_lookups(RemapLookupsParams), threads = THREADS)]
#[entry(remap_rows(RemapRowsParams), threads = THREADS)]
struct RemapKernel;

#[repr(C)]
#[derive(DeviceType)]
struct MapParams {
    checks: Checks,
    entries: DeviceInts,
    offsets: DeviceInts,
    /// The result.
    rows: *mut c_void,
    count: usize,
    hashed: u32,
}

impl MapParams {
    fn new(op: &Operator<'_>, stream: &Stream<'_>, map: &Map<'_>, rows: &Tensor) -> Self {
        Self {
            checks: checks(op, stream),
            entries: map.entries.device(),
            offsets: map.offsets.device(),
            rows: rows.data::<u8>().cast(),
            count: map.count,
            hashed: map.hashed.into(),
        }
    }
}

#[repr(C)]
#[derive(DeviceType)]
struct RemapLookupsParams {
    map: MapParams,
    batch: BatchParams,
    report: BoundsReport,
    /// Each feature's rows before pruning, if they are known.
    limits: DeviceInts,
}

#[repr(C)]
#[derive(DeviceType)]
struct RemapRowsParams {
    map: MapParams,
    tables: DeviceInts,
    indices: DeviceInts,
}

pub(super) fn lookups(
    op: &Operator<'_>,
    map: &Map<'_>,
    batch: &Checked<'_>,
    limits: Option<&Ints<'_>>,
    rows: &Tensor,
) -> Result<()> {
    Stream::run(op, |stream| {
        // The plan lasts for this call only, so the upload of its features is stream-ordered.
        let features = stream.upload(batch.plan.features())?;
        let device = DeviceBatch::with_features(stream, batch, features.data())?;
        let params = RemapLookupsParams {
            report: BoundsReport::new(stream, NAME, batch.plan.bounds_check(), None),
            map: MapParams::new(op, stream, map, rows),
            batch: device.params,
            limits: DeviceInts::or_none(limits),
        };
        device.inspect(stream)?;
        // SAFETY: the kernel clamps all offsets and indices, and there is a row for each lookup.
        unsafe { stream.launch(RemapKernel.remap_lookups(), device.lookup_blocks(stream, LOOKUPS_PER_THREAD), &params) }
    })
}

pub(super) fn rows(
    op: &Operator<'_>,
    map: &Map<'_>,
    tables: &Ints<'_>,
    indices: &Ints<'_>,
    rows: &Tensor,
) -> Result<()> {
    // The kernel reads only the offsets of the tables that it meets.
    check::offsets(op, &map.offsets, map.count)?;
    Stream::run(op, |stream| {
        let map = MapParams::new(op, stream, map, rows);
        let params = RemapRowsParams { map, tables: tables.device(), indices: indices.device() };
        let blocks = grid_stride_blocks(indices.len(), THREADS as usize);
        // SAFETY: the kernel checks all tables, offsets and indices, and the three lists have one length.
        unsafe { stream.launch(RemapKernel.remap_rows(), blocks, &params) }
    })
}
