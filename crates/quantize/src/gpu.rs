//! The launchers of `quantize.cu`.

use crate::codec::{Codec, Kind};
use crate::kernels::QUANTIZE;
use crate::layout::{Borders, Layout, bad_border};
use crate::{decode, encode};
use fbgemm_core::{DType, Error, Result, Tensor, View};
use fbgemm_gpu::{FaultSink, Grid, Stream};
use fbgemm_segments::Operator;
use std::ptr::null;

const THREADS: usize = 256;
/// The values that a lane holds.
const PER_LANE: usize = 16;

fn describe(details: [i64; 4]) -> Error {
    match details {
        [-1, row, low, high] => encode::overflow(row as usize, f32::from_bits(low as u32), f32::from_bits(high as u32)),
        [-2, k, padding, group] => decode::bad_padding(k as usize, padding, group as usize),
        border => bad_border(border),
    }
}

/// `Job` in `layout.cuh`.
#[repr(C)]
struct Params {
    layout: Layout,
    codec: Codec,
    values: *const u8,
    bytes: *const u8,
    borders: *const u8,
    ranges: *const u8,
    sink: FaultSink,
    pieces: usize,
    wide_borders: u32,
    skew: u32,
    dtype: u32,
    team: u32,
}

impl Params {
    fn new(layout: Layout, codec: Codec, values: View<'_>, bytes: View<'_>, sink: FaultSink) -> Self {
        Self {
            layout,
            codec,
            values: values.as_ptr(),
            bytes: bytes.as_ptr(),
            borders: null(),
            ranges: null(),
            sink,
            pieces: 1,
            wide_borders: 0,
            skew: 0,
            dtype: values.dtype() as u32,
            team: layout.group.div_ceil(PER_LANE).min(32).next_power_of_two() as u32,
        }
    }

    fn with_borders(self, borders: Option<&Borders<'_>>) -> Self {
        let Some(Borders { list, skew }) = borders else { return self };
        let wide_borders = (list.dtype() == DType::I64).into();
        Self { borders: list.view().as_ptr(), wide_borders, skew: *skew as u32, ..self }
    }

    fn is_aligned(&self) -> bool {
        let layout = &self.layout;
        let kind = self.codec.kind;
        let run = if self.dtype == DType::F32 as u32 { 16 } else { 8 };
        let access = if kind == Kind::Mx4 { 1 } else { (kind.bits() / 2).max(kind.parameter_bytes() / 2) };
        self.borders.is_null()
            && self.ranges.is_null()
            && layout.group < 1 << 30
            && (layout.width | layout.group).is_multiple_of(4)
            && self.values.addr().is_multiple_of(run)
            && (self.bytes.addr() | layout.record | layout.row_bytes).is_multiple_of(access)
    }

    /// # Safety
    /// The tensors must have the layout's sizes, and the one that the entry writes must be exclusively borrowed.
    unsafe fn launch(&self, stream: &Stream<'_>, entry: &str) -> Result<()> {
        let kernel = if self.is_aligned() {
            QUANTIZE.with(&[self.codec.kind as u32, self.dtype, 1])
        } else {
            QUANTIZE.general()
        };
        let teams = self.layout.rows * self.layout.groups * self.pieces;
        let grid = Grid::covering(teams, THREADS / self.team as usize, THREADS as u32);
        // SAFETY: the caller's promise; the kernels clamp the borders.
        unsafe { stream.launch_untyped(kernel, entry, grid, self) }
    }
}

pub(crate) fn encode(op: &Operator<'_>, job: &encode::Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let sink = stream.fault_sink(encode::NAME, describe, true);
        let mut params =
            Params::new(job.layout, job.codec, job.values, job.bytes.view(), sink).with_borders(job.borders);
        params.ranges = job.ranges.map_or(null(), |ranges| ranges.as_ptr());
        if job.layout.group > 32 * PER_LANE {
            params.team = THREADS as u32;
        }
        // SAFETY: a job's tensors have been checked against its layout.
        unsafe { params.launch(stream, "quantize_groups") }
    })
}

pub(crate) fn decode(op: &Operator<'_>, job: &decode::Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let sink = stream.fault_sink(decode::NAME, describe, true);
        let params = Params::new(job.layout, job.codec, job.values.view(), job.bytes, sink).with_borders(job.borders);
        let params = Params { pieces: job.layout.group.div_ceil(32 * PER_LANE).max(1), ..params };
        // SAFETY: a job's tensors have been checked against its layout.
        unsafe { params.launch(stream, "dequantize_groups") }
    })
}

pub(crate) fn count_values(
    op: &Operator<'_>,
    layout: Layout,
    codec: Codec,
    bytes: View<'_>,
    counts: &mut Tensor,
) -> Result<()> {
    Stream::run(op, |stream| {
        let params = Params::new(layout, codec, counts.view(), bytes, stream.fault_sink(decode::NAME, describe, true));
        let grid = Grid::covering(layout.groups, THREADS, THREADS as u32);
        // SAFETY: the kernel reads the first row, and writes a count for each of its groups.
        unsafe { stream.launch_untyped(QUANTIZE.general(), "count_padded", grid, &params) }
    })
}
