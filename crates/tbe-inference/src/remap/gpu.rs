//! The launchers of `remap.cu`.

use super::{Map, NAME};
use crate::kernels::REMAP;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator, check};
use fbgemm_tbe_common::internal::Audit;
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};

#[repr(C)]
struct MapParams {
    checks: Checks,
    entries: DeviceInts,
    offsets: DeviceInts,
    rows: *mut u8,
    count: usize,
    hashed: u32,
}

impl MapParams {
    fn new(op: &Operator<'_>, stream: &Stream<'_>, map: &Map<'_>, rows: &Tensor) -> Self {
        let checks = checks(op, stream);
        let entries = map.entries.device();
        let offsets = map.offsets.device();
        Self { checks, entries, offsets, rows: rows.data(), count: map.count, hashed: map.hashed.into() }
    }
}

#[repr(C)]
struct Lookups(MapParams, BatchParams, Audit, DeviceInts);

#[repr(C)]
struct Rows(MapParams, DeviceInts, DeviceInts);

pub(super) fn lookups(
    op: &Operator<'_>,
    map: &Map<'_>,
    batch: &Checked<'_>,
    limits: Option<&Ints<'_>>,
    rows: &Tensor,
) -> Result<()> {
    Stream::run(op, |stream| {
        // The plan lasts for this call only, so its features go in the order of the stream.
        let features = stream.upload(batch.plan.features())?;
        let device = DeviceBatch::with_features(stream, batch, features.data())?;
        let audit = Audit::new(stream, NAME, batch.plan.bounds_check(), None);
        let params = Lookups(MapParams::new(op, stream, map, rows), device.params, audit, DeviceInts::or_none(limits));
        device.inspect(stream)?;
        // SAFETY: the kernel clamps all offsets and indices, and there is a row for each lookup.
        unsafe { stream.launch_untyped(REMAP.general(), "remap_lookups", device.lookups_grid(stream, 4), &params) }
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
        let params = Rows(MapParams::new(op, stream, map, rows), tables.device(), indices.device());
        // SAFETY: the kernel checks all tables, offsets and indices, and the three lists have one length.
        unsafe {
            stream.launch_untyped(REMAP.general(), "remap_rows", Grid::covering(indices.len(), 256, 256), &params)
        }
    })
}
